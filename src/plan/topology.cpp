#include "plan/topology.hpp"

#include <cstdint>

#include "core/check.hpp"

namespace tokenferry::plan {
namespace {

constexpr double kLongest = 1e9;

void check_link(const char* operation, const std::string& name, const Link& link) {
  require_range(operation, (name + ".gb_s").c_str(), link.gb_s, 1e-6, 1e5);
  require_range(operation, (name + ".efficiency").c_str(), link.efficiency, 1e-3, 1);
  require_range(operation, (name + ".latency_us").c_str(), link.latency_us, 0, kLongest);
  require_range(operation, (name + ".row_ns").c_str(), link.row_ns, 0, kLongest);
  require_range(operation, (name + ".shared_by").c_str(), link.shared_by, 0, kMaxRanks);
}

}  // namespace

void check(const char* operation, const Topology& topology) {
  require_range(operation, "ranks_per_host", topology.ranks_per_host, 1, kMaxRanks);
  require_range(operation, "launch_us", topology.launch_us, 0, kLongest);
  check_link(operation, "local", topology.local);
  check_link(operation, "network", topology.network);
  if (topology.host_link) {
    check_link(operation, "host_link", *topology.host_link);
  } else if (topology.local.staged || topology.network.staged) {
    refuse(operation, "a staged link needs a host_link, and there is none");
  }
  if (topology.full_mesh && (topology.one_fabric || topology.local.shared_by != 1)) {
    refuse(operation, "the links of a full_mesh each serve one pair of ranks, so it cannot go",
           " with one_fabric or local.shared_by");
  }
  if (topology.offload) {
    require_range(operation, "offload.launch_us", topology.offload->launch_us, 0, kLongest);
    require_range(operation, "offload.max_ranks", topology.offload->max_ranks, 1, kMaxRanks);
  }
}

int count_ranks(const char* operation, std::span<const int> hosts) {
  std::int64_t ranks = 0;
  for (const int size : hosts) {
    require_range(operation, "the ranks of a host", size, 1, kMaxRanks);
    ranks += size;
  }
  require_range(operation, "ranks", ranks, 1, kMaxRanks);
  return static_cast<int>(ranks);
}

}  // namespace tokenferry::plan
