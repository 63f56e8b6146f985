#include "ep/cpu/routing.hpp"

#include <algorithm>
#include <array>
#include <bit>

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

std::uint32_t slots_with(const RouteArgs& args, std::int64_t token, std::int64_t id) {
  std::uint32_t slots = 0;
  for (int k = 0; k < args.shape.top_k; ++k) slots |= args.ids.id(token, k) == id ? 1U << k : 0;
  return slots;
}

void route_token(const RouteArgs& args, std::int64_t token) {
  const Shape& shape = args.shape;
  Seen owners;
  Seen destinations;
  bool leaves = false;
  for (int k = 0; k < shape.top_k; ++k) {
    const std::int64_t position = (token * shape.top_k) + k;
    const std::int64_t id = args.ids.id(token, k);
    int bin = bin_of(args, position, id);
    const std::uint32_t same = args.merges_repeats ? slots_with(args, token, id) : 1U << k;
    if (bin != shape.bad_bin() && std::countr_zero(same) != k) bin = -1;
    Slot slot{-1, -1, -1, 0.0F};
    int destination_row = -1;
    if (bin == shape.bad_bin()) {
      if (args.counts[bin]++ == 0) *args.first_bad = {position, id};
    } else if (bin >= 0) {
      slot = {bin, args.counts[bin]++, -1,
              args.merges_repeats ? same_bits<float>(same) : args.weights.weight(token, k)};
      const int owner = shape.placement.owner(bin);
      if (shape.invariant || owners.first_time(owner)) {
        slot.reply = args.counts[shape.reply_bin(owner)]++;
      }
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
