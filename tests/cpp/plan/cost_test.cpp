#include "plan/cost.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "plan/placement.hpp"
#include "support/expect.hpp"
#include "tokenferry/errors.hpp"

namespace tokenferry::plan {
namespace {

using Hosts = std::vector<int>;

std::vector<int> draw_token(const Routing& routing, std::mt19937& random) {
  const int size = routing.experts / routing.groups;
  std::vector<int> groups;
  std::set<int> experts;
  while (std::ssize(experts) < routing.top_k) {
    const bool first_of_group = std::ssize(groups) < routing.top_groups;
    const int group = first_of_group ? static_cast<int>(random() % routing.groups)
                                     : groups[random() % groups.size()];
    if (first_of_group) {
      if (std::ranges::count(groups, group) > 0) continue;
      groups.push_back(group);
    }
    experts.insert((group * size) + static_cast<int>(random() % size));
  }
  return {experts.begin(), experts.end()};
}

/// Sends tokens one by one over hosts of 3, 1 and 2 ranks, and counts the rows.
std::vector<Flow> simulate(Algorithm algorithm, const Routing& routing) {
  constexpr int kTokens = 3000;
  const Hosts host_of{0, 0, 0, 1, 2, 2};
  const Hosts first_of{0, 3, 4, 6};
  std::mt19937 random(1);
  std::vector<Flow> flows(6);
  for (int token = 0; token < 6 * kTokens; ++token) {
    const int source = token % 6;
    std::set<std::pair<int, int>> hops;
    for (const int expert : draw_token(routing, random)) {
      const int owner = Placement{routing.experts, 6}.owner(expert);
      const int first = first_of[host_of[owner]];
      const int size = first_of[host_of[owner] + 1] - first;
      const int relay = first + ((source - first_of[host_of[source]]) % size);
      const int via = algorithm == Algorithm::relay ? relay : source;
      hops.insert({{source, via}, {via, owner}});
    }
    for (const auto& [from, to] : hops) {
      if (from == to) continue;
      const auto link = host_of[from] == host_of[to] ? &Flow::local : &Flow::network;
      (flows[from].*link).out += 1.0 / kTokens;
      (flows[to].*link).in += 1.0 / kTokens;
    }
  }
  return flows;
}

TEST(Traffic, MatchesASimulationOnUnevenHosts) {
  for (const Routing routing :
       {Routing{20, 3}, {20, 4, 4, 2}, {20, 4, 4, 4}, {20, 3, 10, 2}, {4, 2}}) {
    for (const Algorithm algorithm : {Algorithm::direct, Algorithm::relay}) {
      const std::vector<Flow> counted = simulate(algorithm, routing);
      const std::vector<Flow> modelled = traffic(algorithm, Hosts{3, 1, 2}, routing, false);
      for (int rank = 0; rank < 6; ++rank) {
        for (const auto link : {&Flow::local, &Flow::network}) {
          EXPECT_NEAR((modelled[rank].*link).out, (counted[rank].*link).out, 0.06);
          EXPECT_NEAR((modelled[rank].*link).in, (counted[rank].*link).in, 0.06);
        }
      }
    }
  }
}

Topology two_links(double local_gb_s, double network_gb_s) {
  Topology topology;
  topology.local.gb_s = local_gb_s;
  topology.network.gb_s = network_gb_s;
  return topology;
}

/// Every token needs all 8 ranks, and a combined row takes 1 µs at 1 GB/s.
constexpr Workload kEveryRank{.tokens = 100, .hidden = 500, .routing = {8, 8}};

void expect_combine(const Topology& topology, Algorithm algorithm, double us, Limit limit) {
  const Phase phase = estimate(topology, Hosts{4, 4}, kEveryRank, algorithm).combine;
  EXPECT_NEAR(phase.us, us, 1e-6);
  EXPECT_EQ(phase.limit, limit) << us;
}

TEST(Cost, EachPartOfATopologyHasItsPrice) {
  // Rows a token and rank: direct has 3 local and 4 on the network, relay 6 and 1.
  Topology topology = two_links(2, 1);
  expect_combine(topology, Algorithm::direct, 400, Limit::network);
  expect_combine(topology, Algorithm::relay, 300, Limit::local);
  topology.full_mesh = true;
  expect_combine(topology, Algorithm::relay, 100, Limit::network);
  topology.network.shared_by = 2;
  expect_combine(topology, Algorithm::relay, 200, Limit::network);
  topology.pipelined = false;
  expect_combine(topology, Algorithm::relay, 300, Limit::network);

  topology = two_links(2, 2);
  topology.one_fabric = true;
  expect_combine(topology, Algorithm::direct, 350, Limit::local);
  topology.network.staged = true;
  topology.host_link = Link{.gb_s = 2, .shared_by = 0};
  expect_combine(topology, Algorithm::direct, 800, Limit::host_link);
  topology.local.row_ns = topology.network.row_ns = 2000;
  expect_combine(topology, Algorithm::direct, std::hypot(1400, 800), Limit::engine);
  expect_combine(topology, Algorithm::relay, std::hypot(1600, 350), Limit::engine);
  topology.offload = Offload{.name = "engine", .launch_us = 900, .max_ranks = 8};
  expect_combine(topology, Algorithm::direct, 1700, Limit::latency);
  topology.offload->max_ranks = 7;
  expect_combine(topology, Algorithm::direct, std::hypot(1400, 800), Limit::engine);
}

TEST(Cost, RelayWinsOnlyWhereItSavesMoreThanASecondHop) {
  Topology topology = two_links(100, 1);
  topology.launch_us = 20;
  Workload workload = kEveryRank;
  EXPECT_EQ(choose(topology, Hosts{5, 3}, workload), Algorithm::relay);
  EXPECT_EQ(choose(topology, Hosts{8}, workload), Algorithm::direct);
  EXPECT_EQ(choose(topology, Hosts(8, 1), workload), Algorithm::direct);
  workload.combine_per_expert = true;
  const Estimate singly = estimate(topology, Hosts{4, 4}, workload, Algorithm::relay);
  EXPECT_DOUBLE_EQ(singly.combine.network_bytes, 100 * 4 * 1000);
  EXPECT_DOUBLE_EQ(singly.dispatch.network_bytes, 100 * (1000 + (8 * 8)));
  workload.tokens = 1;
  EXPECT_EQ(choose(topology, Hosts{4, 4}, workload), Algorithm::direct);
  testing::expect_error<InvalidArgument>("plan: the ranks of a host must be from 1",
                                         [&] { choose(topology, Hosts{4, 0}, workload); });
}

TEST(Cost, PackingPaysWhereTheCodecIsSevenTimesARanksShareOfTheLink) {
  Topology topology = two_links(100, 1);
  EXPECT_TRUE(packing_pays(topology, Hosts{2, 2}, 7.1));
  EXPECT_FALSE(packing_pays(topology, Hosts{2, 2}, 6.9));
  topology.network.shared_by = 0;
  EXPECT_TRUE(packing_pays(topology, Hosts{2, 2}, 3.6));
  EXPECT_FALSE(packing_pays(topology, Hosts{4}, 100));
}

}  // namespace
}  // namespace tokenferry::plan
