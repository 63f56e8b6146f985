#include "plan/balance.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

namespace tokenferry::plan {
namespace {

using Counts = std::vector<double>;

double hottest_over_mean(const Counts& counts, const Assignment& placement) {
  return std::ranges::max(rank_loads(counts, placement)) * static_cast<double>(placement.size()) /
         std::accumulate(counts.begin(), counts.end(), 0.0);
}

void expect_valid(const Assignment& placement, int experts, int ranks, int spare_slots) {
  ASSERT_EQ(std::ssize(placement), ranks);
  const int slots = experts + spare_slots;
  std::multiset<int> all;
  for (const std::vector<int>& held : placement) {
    EXPECT_EQ(std::set(held.begin(), held.end()).size(), held.size());
    EXPECT_GE(std::ssize(held), slots / ranks);
    EXPECT_LE(std::ssize(held), (slots + ranks - 1) / ranks);
    all.insert(held.begin(), held.end());
  }
  EXPECT_EQ(std::ssize(all), slots);
  for (int expert = 0; expert < experts; ++expert) EXPECT_TRUE(all.contains(expert));
}

TEST(Balance, KeepsItsRulesForAnyShape) {
  std::mt19937 random(1);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  int kept = 0;
  for (int round = 0; round < 200; ++round) {
    BalanceOptions options{.hosts = std::vector<int>(1 + below(3)), .groups = 1 + below(3)};
    for (int& size : options.hosts) size = 1 + below(2);
    const int ranks = std::accumulate(options.hosts.begin(), options.hosts.end(), 0);
    const int size = 1 + below(2);
    options.top_k = size;
    Counts counts(options.groups * size);
    for (double& count : counts) count = below(3) == 0 ? below(1000) : below(3);
    const int experts = options.groups * size;
    options.spare_slots = below((experts * (ranks - 1)) + 1) / (1 + below(4));
    const Balanced found = balance(counts, options);
    expect_valid(found.placement, experts, ranks, options.spare_slots);
    kept += found.groups_kept ? 1 : 0;
  }
  EXPECT_GT(kept, 0);
}

TEST(Balance, KeepsItsRulesFromAnyCurrentPlacement) {
  std::mt19937 random(2);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  for (int round = 0; round < 200; ++round) {
    const int ranks = 1 + below(4);
    const int experts = 1 + below(7);
    Counts counts(experts);
    for (double& count : counts) count = below(3) == 0 ? below(1000) : below(2);
    Assignment current(ranks);
    for (std::vector<int>& held : current) {
      const int fill = below(4);
      for (int expert = 0; expert < experts; ++expert) {
        if (below(3) < fill) held.push_back(expert);
      }
    }
    BalanceOptions options{.hosts = {ranks}, .current = current};
    options.spare_slots = below((experts * (ranks - 1)) + 1) / (1 + below(4));
    const Assignment placement = balance(counts, options).placement;
    expect_valid(placement, experts, ranks, options.spare_slots);
    options.current = placement;
    options.max_moves = 0;
    EXPECT_EQ(balance(counts, options).placement, placement);
  }
}

TEST(Balance, EvensOutASkewedLayer) {
  Counts counts;
  for (int expert = 0; expert < 64; ++expert) counts.push_back(1e5 / (expert + 1));
  const Assignment placement = balance(counts, {.hosts = {8}, .spare_slots = 8}).placement;
  expect_valid(placement, 64, 8, 8);
  EXPECT_LT(hottest_over_mean(counts, placement), 1.001);
}

TEST(Balance, CopiesALightExpertWhereThatAddsUpBetter) {
  // Copying the heaviest gives 6 + 2 and 6 + 10.
  const Counts counts{12, 10, 2};
  const Assignment placement = balance(counts, {.hosts = {2}, .spare_slots = 1}).placement;
  EXPECT_EQ(std::ranges::max(rank_loads(counts, placement)), 13);
}

TEST(Balance, KeepsGroupsTogetherOnlyWhereThatSavesTraffic) {
  Counts counts;
  for (int expert = 0; expert < 256; ++expert) counts.push_back(100 + (expert * 37 % 101));
  BalanceOptions options{
      .hosts = {2, 4, 2, 4, 4}, .spare_slots = 16, .top_k = 8, .groups = 8, .top_groups = 4};
  const Balanced found = balance(counts, options);
  EXPECT_TRUE(found.groups_kept);
  expect_valid(found.placement, 256, 16, 16);
  EXPECT_LT(hottest_over_mean(counts, found.placement), 1.02);
  std::set<std::pair<int, int>> groups_on_hosts;
  for (int host = 0, rank = 0; host < 5; ++host) {
    for (int i = 0; i < options.hosts[host]; ++i) {
      for (const int expert : found.placement[rank++]) groups_on_hosts.emplace(expert / 32, host);
    }
  }
  EXPECT_EQ(groups_on_hosts.size(), 8);

  options.top_groups = 8;  // Every token would visit every host.
  EXPECT_FALSE(balance(counts, options).groups_kept);
  options.top_groups = 4;
  for (int expert = 0; expert < 32; ++expert) counts[expert] *= 10;  // One host would do half.
  EXPECT_FALSE(balance(counts, options).groups_kept);
}

}  // namespace
}  // namespace tokenferry::plan
