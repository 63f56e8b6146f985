#pragma once

#include <bit>
#include <cstdint>
#include <numeric>
#include <vector>

namespace tokenferry::kv {

/// A stable sort by an unsigned member, in a pass for each 11 bits in which the items differ. On a
/// million items, comparisons take several times as long.
template <class Item>
void radix_sort(std::vector<Item>& items, std::uint64_t Item::* key) {
  constexpr int kBits = 11;
  constexpr std::uint64_t kMask = (1 << kBits) - 1;
  std::uint64_t differing = 0;
  for (const Item& item : items) differing |= item.*key ^ items.front().*key;
  std::vector<Item> sorted(items.size());
  while (differing != 0) {
    const int shift = std::countr_zero(differing);
    differing &= ~(kMask << shift);
    std::vector<std::size_t> starts(kMask + 1);
    for (const Item& item : items) ++starts[(item.*key >> shift) & kMask];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), std::size_t{0});
    for (const Item& item : items) sorted[starts[(item.*key >> shift) & kMask]++] = item;
    items.swap(sorted);
  }
}

}  // namespace tokenferry::kv
