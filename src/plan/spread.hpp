#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tokenferry::plan {

/// The ids of the experts that each rank holds.
using Assignment = std::vector<std::vector<int>>;

/// Fills `slots` slots of `ranks` ranks with every expert and copies of some, so that the hottest
/// rank is as cool as a search of about `steps` steps can make it. No rank holds an expert twice,
/// and ranks' slots differ by at most one. Needs experts <= slots <= experts * ranks.
Assignment spread(std::span<const double> counts, int ranks, int slots, std::int64_t steps);

/// Each rank's tokens, where an expert's are split evenly among its copies.
std::vector<double> rank_loads(std::span<const double> counts, const Assignment& assignment);

}  // namespace tokenferry::plan
