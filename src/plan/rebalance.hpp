#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/spread.hpp"

namespace tokenferry::plan {

/// A placement whose hottest rank is within this factor of the mean is left alone.
inline constexpr double kEvenEnough = 1.02;

struct RebalanceOptions {
  int slots = 0;           ///< As for `spread`.
  int max_moves = 0;       ///< The result has more only if no valid placement is that near.
  std::int64_t steps = 0;  ///< Bounds the search.
  /// An expert goes only to a host that has some of its group of `group_size` experts already.
  std::vector<int> host_of_rank;
  int group_size = 1;
};

/// A placement under the rules of `spread` that is few moves away from `current`. That one may
/// break the rules, and lack experts, but no rank of it has an expert twice.
Assignment rebalance(std::span<const double> counts, const Assignment& current,
                     const RebalanceOptions& options);

/// The experts that ranks hold in `after` and not in `before`, and so must load.
int count_moves(const Assignment& before, const Assignment& after);

}  // namespace tokenferry::plan
