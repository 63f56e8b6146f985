#pragma once

#include <cstdint>
#include <span>

#include "plan/routing.hpp"
#include "plan/topology.hpp"
#include "plan/traffic.hpp"

// The cost model. `hosts` holds the ranks of each host. It uses only operations that IEEE 754
// rounds exactly, in a fixed order, so ranks that pass the same values get the same answer on any
// machine.
namespace tokenferry::plan {

struct Workload {
  std::int64_t tokens = 0;  ///< Of each rank.
  std::int64_t hidden = 0;
  Routing routing;
  int dispatch_bytes = 2;  ///< Of an element. With 1, every 128 of them carry an FP32 scale.
  int combine_bytes = 2;
  bool dispatch_per_expert = false;  ///< A row for each (token, expert), not each (token, rank).
  bool combine_per_expert = false;   ///< The same on the way back, as in an invariant group.
};

/// What a phase spends the most time on.
enum class Limit : std::uint8_t { latency, local, network, host_link, engine };

struct Phase {
  double us = 0;
  Limit limit = Limit::latency;
  double network_bytes = 0;  ///< What the busiest rank sends to other hosts, or takes from them.
};

struct Estimate {
  Phase dispatch;
  Phase combine;
  bool offloaded = false;
};

Estimate estimate(const Topology& topology, std::span<const int> hosts, const Workload& workload,
                  Algorithm algorithm);

/// The algorithm with the shorter round trip; `direct` where they tie.
Algorithm choose(const Topology& topology, std::span<const int> hosts, const Workload& workload);

/// Whether packing rows to 1 / `ratio` of their size saves more time on the network than it takes.
/// Each rank packs what it sends and unpacks what it gets, both at `codec_gb_s` of plain bytes.
bool packing_pays(const Topology& topology, std::span<const int> hosts, double codec_gb_s,
                  double ratio = 1.4);

}  // namespace tokenferry::plan
