#include "ep/validation.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/check.hpp"

namespace tokenferry::ep {
namespace {

void require(bool holds, int origin, const char* rule) {
  if (!holds) throw IntegrityError(concat("dispatch: rank ", origin, " sent ", rule));
}

}  // namespace

void validate_header(const Shape& shape, std::int64_t max_tokens, int origin,
                     const Header& header) {
  require(header.by_destination == 1 && header.parts >= 1 && header.parts <= kMostParts, origin,
          "a header that no rank writes");
  validate_counts(shape, max_tokens, origin, std::span(header.counts(), shape.bins()));
}

void validate_counts(const Shape& shape, std::int64_t max_tokens, int origin,
                     std::span<const std::int32_t> counts) {
  const auto total = [&](int first, int end) {
    return std::accumulate(counts.begin() + first, counts.begin() + end, std::int64_t{0});
  };
  const std::int64_t tokens = counts[shape.tokens_bin()];
  require(std::ranges::min(counts) >= 0, origin, "a negative count");
  require(tokens <= max_tokens, origin, "more tokens than max_tokens");
  require(total(0, shape.placement.experts) <= tokens * shape.top_k, origin,
          "more slots than its tokens have");
  for (int rank = 0; rank < shape.ranks(); ++rank) {
    const std::int64_t slots = total(shape.placement.first(rank), shape.placement.first(rank + 1));
    require(counts[shape.reply_bin(rank)] <= slots, origin, "more replies than slots");
    require(rank == 0 || counts[shape.destination_bin(rank - 1)] <= tokens, origin,
            "more tokens for one rank than it has");
  }
}

void validate_slots(const Shape& shape, int origin, const std::int32_t* announced,
                    std::span<const Slot> slots, std::span<const int> owners) {
  std::vector<std::int32_t> counts(shape.bins());
  // For each rank, the last token with a slot there: -1 for none, -2 if it is not checked.
  std::vector<std::int64_t> last(shape.ranks(), -2);
  for (const int owner : owners) last[owner] = -1;
  for (std::int64_t position = 0; position < std::ssize(slots); ++position) {
    const Slot& slot = slots[position];
    require(slot.expert >= -1 && slot.expert < shape.placement.experts, origin,
            "an id that names no expert");
    if (slot.expert < 0) continue;
    const int owner = shape.placement.owner(slot.expert);
    if (last[owner] == -2) continue;
    const bool leads = shape.invariant || last[owner] != position / shape.top_k;
    last[owner] = position / shape.top_k;
    require(slot.ordinal == counts[slot.expert]++ &&
                slot.reply == (leads ? counts[shape.reply_bin(owner)]++ : -1),
            origin, "slots that are not numbered in order");
  }
  for (const int owner : owners) {
    const auto first = counts.begin() + shape.placement.first(owner);
    require(std::equal(first, first + shape.placement.count(owner),
                       announced + shape.placement.first(owner)) &&
                counts[shape.reply_bin(owner)] == announced[shape.reply_bin(owner)],
            origin, "slots that do not add up to its counts");
  }
}

}  // namespace tokenferry::ep
