#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/routing.hpp"

namespace tokenferry::plan {

enum class Algorithm : std::uint8_t {
  direct,  ///< A token goes once to each rank that needs it.
  /// A token goes once to each host that needs it, to the rank with the sender's local index
  /// (modulo that host's ranks). It fans out there, and is summed there before the way back.
  relay,
};

struct Rows {
  double out = 0;
  double in = 0;
};

/// The rows that one rank moves in a dispatch, on average, when every rank has one token. A combine
/// moves the same rows the other way.
struct Flow {
  Rows local;
  Rows network;
  double pair = 0;       ///< The most that it takes from any one rank of its host.
  double forwarded = 0;  ///< What it takes from the network on behalf of its host.
};

/// A flow for each rank, host after host, with experts in contiguous runs. With `row_per_expert`,
/// the rows of one token are never merged.
std::vector<Flow> traffic(Algorithm algorithm, std::span<const int> hosts, const Routing& routing,
                          bool row_per_expert);

}  // namespace tokenferry::plan
