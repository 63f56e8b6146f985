#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plan/spread.hpp"

namespace tokenferry::plan {

inline constexpr int kMaxBalancedExperts = 16384;
inline constexpr int kMaxBalancedRanks = 4096;
inline constexpr int kMaxSpareSlots = 16384;

struct BalanceOptions {
  std::vector<int> hosts;  ///< The ranks of each host.
  int spare_slots = 0;     ///< Extra copies, over all ranks.
  /// The model's routing, as in `Routing`. It matters only with several groups and several hosts.
  int top_k = 1;
  int groups = 1;
  int top_groups = 1;
  /// With the placement in use, the result is near it, and at most `max_moves` away.
  std::optional<Assignment> current = std::nullopt;
  std::optional<int> max_moves = std::nullopt;
};

struct Balanced {
  Assignment placement;
  bool groups_kept = false;  ///< Each routing group is on one host, or on hosts of its own.
  int moves = 0;             ///< From `current`: the experts that ranks must load.
};

/// Places experts by `counts`, the tokens that each got. The same input gives the same placement.
///
/// Groups are kept together where that lowers the hottest rank's load times the hosts that a token
/// visits, and the slots allow it. From a `current` placement, a group spreads to no further host.
Balanced balance(std::span<const double> counts, const BalanceOptions& options);

}  // namespace tokenferry::plan
