#include "kv/cache/space.hpp"

#include <iterator>

namespace tokenferry::kv {

std::optional<Extent> Space::take(std::int64_t bytes) {
  auto found = by_offset_.find(last_end_);
  if (found == by_offset_.end() || found->second < bytes) {
    const auto tightest = by_size_.lower_bound({bytes, 0});
    if (tightest == by_size_.end()) return std::nullopt;
    found = by_offset_.find(tightest->second);
  }
  const Extent gap = remove(found);
  last_end_ = gap.offset + bytes;
  add({last_end_, gap.bytes - bytes});
  return Extent{gap.offset, bytes};
}

Extent Space::take_before(std::int64_t end) {
  if (by_offset_.empty()) return {end, 0};
  const auto last = std::prev(by_offset_.end());
  return last->first + last->second == end ? remove(last) : Extent{end, 0};
}

void Space::give_back(Extent extent) {
  if (extent.bytes == 0) return;
  if (const auto after = by_offset_.find(extent.offset + extent.bytes); after != by_offset_.end()) {
    extent.bytes += remove(after).bytes;
  }
  if (const auto next = by_offset_.lower_bound(extent.offset); next != by_offset_.begin()) {
    if (const auto before = std::prev(next); before->first + before->second == extent.offset) {
      const Extent gap = remove(before);
      extent = {gap.offset, gap.bytes + extent.bytes};
    }
  }
  add(extent);
}

std::optional<Extent> Space::gap_from(std::int64_t offset) const {
  const auto next = by_offset_.upper_bound(offset);
  if (next != by_offset_.begin()) {
    const auto [start, bytes] = *std::prev(next);
    if (start + bytes > offset) return Extent{offset, start + bytes - offset};
  }
  if (next == by_offset_.end()) return std::nullopt;
  return Extent{next->first, next->second};
}

void Space::add(Extent gap) {
  if (gap.bytes == 0) return;
  by_offset_.emplace(gap.offset, gap.bytes);
  by_size_.emplace(gap.bytes, gap.offset);
}

Extent Space::remove(Gaps::iterator gap) {
  const Extent extent{gap->first, gap->second};
  by_size_.erase({extent.bytes, extent.offset});
  by_offset_.erase(gap);
  return extent;
}

}  // namespace tokenferry::kv
