#include "plan/cost.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "core/check.hpp"

namespace tokenferry::plan {
namespace {

void check(const Workload& workload) {
  require_range("plan", "tokens", workload.tokens, 0, std::int64_t{1} << 40);
  require_range("plan", "hidden", workload.hidden, 1, std::int64_t{1} << 40);
  require_range("plan", "dispatch_bytes", workload.dispatch_bytes, 1, 8);
  require_range("plan", "combine_bytes", workload.combine_bytes, 1, 8);
  check("plan", workload.routing);
}

std::int64_t dispatch_row_bytes(const Workload& workload) {
  const std::int64_t scales = workload.dispatch_bytes == 1 ? (workload.hidden + 127) / 128 : 0;
  const int ids_and_weights = workload.dispatch_per_expert ? 0 : 2 * workload.routing.top_k;
  return (workload.hidden * workload.dispatch_bytes) + (4 * (scales + ids_and_weights));
}

int sharers(const Link& link, int host_size) {
  return link.shared_by == 0 ? host_size : std::min(link.shared_by, host_size);
}

/// Prices the flows of one algorithm on one machine.
struct Pricing {
  const Topology& topology;
  std::span<const int> hosts;
  std::vector<Flow> flows;
  const Offload* offload;

  template <class Of>
  [[nodiscard]] double most(const Of& of) const {
    double found = 0;
    for (const Flow& flow : flows) found = std::max(found, of(flow));
    return found;
  }

  /// The rows on the busiest link of a kind, in its busier direction, given which rows use it.
  [[nodiscard]] double busiest(const Link& link, bool local, bool network) const {
    double found = 0;
    auto flow = flows.begin();
    for (const int size : hosts) {
      Rows rows;
      for (int i = 0; i < size; ++i, ++flow) {
        if (i % sharers(link, size) == 0) rows = {};
        rows.out += (local ? flow->local.out : 0) + (network ? flow->network.out : 0);
        rows.in += (local ? flow->local.in : 0) + (network ? flow->network.in : 0);
        found = std::max({found, rows.out, rows.in});
      }
    }
    return found;
  }

  [[nodiscard]] double latency_us() const {
    const auto across = [&](const Link& link) {
      // A staged row crosses a host link at either end.
      const double staging = link.staged && topology.host_link ? topology.host_link->latency_us : 0;
      return link.latency_us + (2 * staging);
    };
    const double launch = offload != nullptr ? offload->launch_us : topology.launch_us;
    const double local = flows.size() > hosts.size() ? across(topology.local) : 0;
    const double network = hosts.size() > 1 ? across(topology.network) : 0;
    const bool two_hops = most([](const Flow& flow) { return flow.forwarded; }) > 0;
    return two_hops ? (2 * launch) + local + network : launch + std::max(local, network);
  }

  /// The busiest engine's time for one token a rank. A forwarded row is picked up a second time.
  [[nodiscard]] double engine_ns() const {
    if (offload != nullptr) return 0;
    const double local = topology.local.row_ns;
    const double network = topology.network.row_ns;
    return most([&](const Flow& flow) {
      return (flow.forwarded * local) +
             std::max((flow.local.out * local) + (flow.network.out * network),
                      (flow.local.in * local) + (flow.network.in * network));
    });
  }

  [[nodiscard]] Phase phase(double tokens, std::int64_t row_bytes) const {
    const double bytes = tokens * static_cast<double>(row_bytes);
    const auto time_on = [&](const Link& link, bool local, bool network) {
      return bytes * busiest(link, local, network) / link.bytes_per_us();
    };
    const double local = topology.full_mesh
                             ? bytes * most([](const Flow& flow) { return flow.pair; }) /
                                   topology.local.bytes_per_us()
                             : time_on(topology.local, true, topology.one_fabric);
    const double network = time_on(topology.network, false, true);
    const double host_link =
        topology.host_link
            ? time_on(*topology.host_link, topology.local.staged, topology.network.staged)
            : 0;
    const double engine = tokens * engine_ns() / 1e3;
    const double latency = latency_us();

    const double links =
        topology.pipelined ? std::max({local, network, host_link}) : local + network + host_link;
    const std::array<std::pair<double, Limit>, 5> parts{{{latency, Limit::latency},
                                                         {local, Limit::local},
                                                         {network, Limit::network},
                                                         {host_link, Limit::host_link},
                                                         {engine, Limit::engine}}};
    // The two overlap, but not fully: a wider row always takes longer.
    const double moving = engine > 0 ? std::sqrt((links * links) + (engine * engine)) : links;
    return {.us = latency + moving,
            .limit = std::ranges::max(parts).second,
            .network_bytes = bytes * busiest(Link{}, false, true)};
  }
};

}  // namespace

Estimate estimate(const Topology& topology, std::span<const int> hosts, const Workload& workload,
                  Algorithm algorithm) {
  check("plan", topology);
  check(workload);
  const int ranks = count_ranks("plan", hosts);
  const Offload* offload =
      topology.offload && ranks <= topology.offload->max_ranks ? &*topology.offload : nullptr;
  // Without both kinds of link there is nothing to relay, and the two must tie exactly.
  if (hosts.size() == 1 || std::cmp_equal(hosts.size(), ranks)) algorithm = Algorithm::direct;

  const auto tokens = static_cast<double>(workload.tokens);
  Pricing pricing{topology, hosts,
                  traffic(algorithm, hosts, workload.routing, workload.dispatch_per_expert),
                  offload};
  const Phase dispatch = pricing.phase(tokens, dispatch_row_bytes(workload));
  if (workload.combine_per_expert != workload.dispatch_per_expert) {
    pricing.flows = traffic(algorithm, hosts, workload.routing, workload.combine_per_expert);
  }
  return {dispatch, pricing.phase(tokens, workload.hidden * workload.combine_bytes),
          offload != nullptr};
}

Algorithm choose(const Topology& topology, std::span<const int> hosts, const Workload& workload) {
  const auto round_trip = [&](Algorithm algorithm) {
    const Estimate found = estimate(topology, hosts, workload, algorithm);
    return found.dispatch.us + found.combine.us;
  };
  return round_trip(Algorithm::relay) < round_trip(Algorithm::direct) ? Algorithm::relay
                                                                      : Algorithm::direct;
}

bool packing_pays(const Topology& topology, std::span<const int> hosts, double codec_gb_s,
                  double ratio) {
  check("plan", topology);
  count_ranks("plan", hosts);
  require_range("plan", "codec_gb_s", codec_gb_s, 1e-6, 1e6);
  require_range("plan", "ratio", ratio, 1, 1e6);
  if (hosts.size() == 1) return false;

  const auto us_per_byte = [&](const Link& link) {
    return sharers(link, std::ranges::max(hosts)) / link.bytes_per_us();
  };
  double link = us_per_byte(topology.network);
  if (topology.network.staged && topology.host_link) {
    const double staging = us_per_byte(*topology.host_link);
    link = topology.pipelined ? std::max(link, staging) : link + staging;
  }
  return link * (1 - (1 / ratio)) > 2 / (codec_gb_s * 1e3);
}

}  // namespace tokenferry::plan
