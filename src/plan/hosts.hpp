#pragma once

#include <algorithm>
#include <iterator>
#include <vector>

namespace tokenferry::plan {

/// Which ranks share a host. Those of one host need not be neighbours.
class Hosts {
 public:
  /// Ranks with equal labels share a host.
  template <class Label>
  explicit Hosts(const std::vector<Label>& labels) {
    for (int rank = 0; rank < std::ssize(labels); ++rank) {
      const auto found = std::ranges::find_if(
          members_, [&](const auto& members) { return labels[members[0]] == labels[rank]; });
      host_.push_back(static_cast<int>(found - members_.begin()));
      auto& members = found == members_.end() ? members_.emplace_back() : *found;
      local_rank_.push_back(static_cast<int>(members.size()));
      members.push_back(rank);
    }
  }

  [[nodiscard]] int count() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] int ranks() const { return static_cast<int>(host_.size()); }
  [[nodiscard]] bool together(int one, int other) const { return host_[one] == host_[other]; }
  /// The ranks of `rank`'s host, itself included.
  [[nodiscard]] const std::vector<int>& around(int rank) const { return members_[host_[rank]]; }
  [[nodiscard]] const std::vector<std::vector<int>>& members() const { return members_; }
  /// How many other ranks share `rank`'s host.
  [[nodiscard]] int neighbours(int rank) const { return static_cast<int>(around(rank).size()) - 1; }

  /// The ranks of all other hosts than `rank`'s.
  [[nodiscard]] std::vector<int> remote(int rank) const {
    std::vector<int> found;
    for (int other = 0; other < ranks(); ++other) {
      if (!together(rank, other)) found.push_back(other);
    }
    return found;
  }

  /// The rank on `owner`'s host that takes `origin`'s relayed tokens: the one with its local rank,
  /// which on a rail-optimised network shares its switch.
  [[nodiscard]] int gateway(int origin, int owner) const {
    return around(owner)[local_rank_[origin] % around(owner).size()];
  }

  /// Where `to` comes in `from`'s order of sending, or -1 for itself. Neighbours come first,
  /// starting with the next, so that no rank is everyone's first.
  [[nodiscard]] int send_order(int from, int to) const {
    const auto& own = around(from);
    const int size = static_cast<int>(own.size());
    if (together(from, to)) return ((local_rank_[to] - local_rank_[from] + size) % size) - 1;
    return size - 1 + to - static_cast<int>(std::ranges::lower_bound(own, to) - own.begin());
  }

 private:
  std::vector<int> host_;
  std::vector<int> local_rank_;  // A rank's index within its host.
  std::vector<std::vector<int>> members_;
};

}  // namespace tokenferry::plan
