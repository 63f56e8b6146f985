#include "plan/traffic.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "plan/placement.hpp"

namespace tokenferry::plan {
namespace {

/// The rows that one token has for each rank and for each host.
struct Demand {
  std::vector<double> ranks;
  std::vector<double> hosts;
};

Demand demand_of(std::span<const int> hosts, const Routing& routing, bool row_per_expert) {
  const Placement placement{routing.experts, std::accumulate(hosts.begin(), hosts.end(), 0)};
  const auto rows_for = [&](int rank, int ranks) {
    const int first = placement.first(rank);
    const int count = placement.first(rank + ranks) - first;
    return row_per_expert ? static_cast<double>(routing.top_k) * count / routing.experts
                          : reach(routing, first, count);
  };
  Demand demand;
  int rank = 0;
  for (const int size : hosts) {
    demand.hosts.push_back(rows_for(rank, size));
    for (int i = 0; i < size; ++i) demand.ranks.push_back(rows_for(rank++, 1));
  }
  return demand;
}

/// For each rank of a host of `size`: how many ranks' tokens it fans out, its own among them.
std::vector<int> relayed_sources(std::span<const int> hosts, int size) {
  int rounds = 0;
  std::vector<int> sources(size);
  for (const int other : hosts) {
    rounds += other / size;
    for (int i = 0; i < other % size; ++i) ++sources[i];
  }
  for (int& count : sources) count += rounds;
  return sources;
}

/// `sources` never rises, so the most is among the first two.
int most_of_others(std::span<const int> sources, int rank) {
  if (rank > 0) return sources[0];
  return sources.size() > 1 ? sources[1] : 0;
}

double sum(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

}  // namespace

std::vector<Flow> traffic(Algorithm algorithm, std::span<const int> hosts, const Routing& routing,
                          bool row_per_expert) {
  const Demand demand = demand_of(hosts, routing, row_per_expert);
  const int ranks = static_cast<int>(demand.ranks.size());
  const double to_ranks = sum(demand.ranks);
  const double to_hosts = sum(demand.hosts);
  const bool relay = algorithm == Algorithm::relay;

  std::map<int, std::vector<int>> sources_by_size;
  std::vector<Flow> flows;
  flows.reserve(ranks);
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    const int size = hosts[host];
    std::vector<int>& sources = sources_by_size[size];
    if (sources.empty()) sources = relay ? relayed_sources(hosts, size) : std::vector<int>(size, 1);
    const auto needs = std::span(demand.ranks).subspan(flows.size(), size);
    const double to_here = sum(needs);
    for (int i = 0; i < size; ++i) {
      Flow& flow = flows.emplace_back();
      flow.local.out = sources[i] * (to_here - needs[i]);
      flow.local.in = ((relay ? ranks : size) - sources[i]) * needs[i];
      flow.pair = most_of_others(sources, i) * needs[i];
      if (relay) {
        flow.network = {to_hosts - demand.hosts[host], (sources[i] - 1) * demand.hosts[host]};
        if (size > 1) flow.forwarded = flow.network.in;
      } else {
        flow.network = {to_ranks - to_here, (ranks - size) * needs[i]};
      }
    }
  }
  return flows;
}

}  // namespace tokenferry::plan
