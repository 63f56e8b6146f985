#include "ep/cpu/routing.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "ep/resolve.hpp"

namespace tokenferry::ep::cpu {
namespace {

/// The bins that a token has counted itself into.
class Seen {
 public:
  bool first_time(int bin) {
    if (std::find(bins_.data(), end_, bin) != end_) return false;
    *end_++ = bin;
    return true;
  }

 private:
  std::array<int, kMaxTopK> bins_{};
  int* end_ = bins_.data();
};

/// A slot's bin, or -1, and its weight.
std::pair<int, float> read_slot(const RouteArgs& args, std::int64_t token, int k) {
  const std::int64_t id = args.ids.id(token, k);
  const int bin = bin_of(args, (token * args.shape.top_k) + k, id);
  if (bin < 0 || bin == args.shape.bad_bin()) return {bin, 0.0F};
  if (!args.merges_repeats) return {bin, args.weights.weight(token, k)};
  std::uint32_t same = 0;
  for (int j = 0; j < args.shape.top_k; ++j) same |= args.ids.id(token, j) == id ? 1U << j : 0;
  return {std::countr_zero(same) == k ? bin : -1, same_bits<float>(same)};
}

void route_token(const RouteArgs& args, std::int64_t token) {
  const Shape& shape = args.shape;
  Seen owners;
  Seen destinations;
  bool leaves = false;
  for (int k = 0; k < shape.top_k; ++k) {
    const std::int64_t position = (token * shape.top_k) + k;
    const auto [bin, weight] = read_slot(args, token, k);
    Slot slot{-1, -1, -1, 0.0F};
    int destination_row = -1;
    if (bin == shape.bad_bin()) {
      if (args.counts[bin]++ == 0) *args.first_bad = {position, args.ids.id(token, k)};
    } else if (bin >= 0) {
      slot = {bin, args.counts[bin]++, -1, weight};
      const int owner = shape.placement.owner(bin);
      const bool replies = shape.invariant || owners.first_time(owner);
      if (replies) slot.reply = args.counts[shape.reply_bin(owner)]++;
      leaves = leaves || owner != shape.rank;
      const int destination = args.destinations != nullptr ? args.destinations[owner] : -1;
      if (destination >= 0 && destinations.first_time(destination))
        destination_row = args.counts[shape.destination_bin(destination)]++;
    }
    args.slots[position] = slot;
    if (args.destinations != nullptr) args.destination_rows[position] = destination_row;
  }
  if (args.destinations == nullptr && args.exports != nullptr) {
    args.exports[token] = leaves ? static_cast<std::int32_t>(token) : -1;
  }
}

void list_exports(const RouteArgs& args, std::int64_t token) {
  const Shape& shape = args.shape;
  std::int32_t* exports = args.exports + (token * shape.most_destinations());
  int found = 0;
  for (auto position = token * shape.top_k; position < (token + 1) * shape.top_k; ++position) {
    const int row = args.destination_rows[position];
    if (row >= 0) exports[found++] = export_row(args, args.slots[position].expert, row);
  }
  if (found < shape.most_destinations()) exports[found] = -1;
}

}  // namespace

void route(const RouteArgs& args) {
  std::fill_n(args.counts, args.shape.bins(), 0);
  for (std::int64_t token = 0; token < args.tokens; ++token) route_token(args, token);
  for (std::int64_t token = 0; args.destinations != nullptr && token < args.tokens; ++token) {
    list_exports(args, token);
  }
  args.counts[args.shape.tokens_bin()] = static_cast<std::int32_t>(args.tokens);
  if (args.posted_counts != nullptr)
    std::copy_n(args.counts, args.shape.bins(), args.posted_counts);
  if (args.posted_slots != nullptr) {
    std::copy_n(args.slots, args.tokens * args.shape.top_k, args.posted_slots);
  }
}

void lay_out(const LayoutArgs& args) {
  const plan::Placement& placement = args.shape.placement;
  for (int expert = 0; expert < placement.experts; ++expert) args.add_up(expert);
  for (int rank = 0; rank < placement.ranks; ++rank) {
    args.describe(rank);
    int rows = 0;
    for (int expert = placement.first(rank); expert < placement.first(rank + 1); ++expert) {
      if (rank == args.shape.rank) args.place(expert, rows);
      rows += args.room(expert);
    }
    args.close(rank, rows);
  }
}

}  // namespace tokenferry::ep::cpu
