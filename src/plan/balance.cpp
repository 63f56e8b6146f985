#include "plan/balance.hpp"

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>

#include "core/check.hpp"
#include "plan/placement.hpp"
#include "plan/rebalance.hpp"
#include "plan/routing.hpp"
#include "plan/topology.hpp"

namespace tokenferry::plan {
namespace {

constexpr const char* kOperation = "balance";
constexpr int kMaxGroups = 256;
/// Bounds the search by work, not by time, so that every rank finds the same placement.
constexpr std::int64_t kSteps = 30'000'000;

/// Hosts that hold whole routing groups: one host, or several where hosts outnumber groups.
struct Zone {
  std::span<const int> hosts;
  int ranks = 0;
  std::vector<int> groups;
  double load = 0;
  int slots = 0;

  [[nodiscard]] double heat(double more = 0) const { return (load + more) / ranks; }
};

/// Swaps one pair of groups if that cools the hotter of two zones.
bool swap_pair(Zone& hot, Zone& cool, std::span<const double> loads) {
  for (int& given : hot.groups) {
    for (int& taken : cool.groups) {
      const double moved = loads[given] - loads[taken];
      if (std::max(hot.heat(-moved), cool.heat(moved)) < hot.heat() * (1 - 1e-9)) {
        hot.load -= moved;
        cool.load += moved;
        std::swap(given, taken);
        return true;
      }
    }
  }
  return false;
}

/// Gives each zone groups in proportion to its ranks, with loads as even as swaps make them.
std::vector<Zone> deal_groups(std::span<const double> loads, std::span<const int> hosts) {
  const Placement runs{static_cast<int>(hosts.size()),
                       static_cast<int>(std::min(hosts.size(), loads.size()))};
  std::vector<Zone> zones(runs.ranks);
  for (int i = 0; i < runs.ranks; ++i) {
    zones[i].hosts = hosts.subspan(runs.first(i), runs.count(i));
    zones[i].ranks = count_ranks(kOperation, zones[i].hosts);
  }
  std::vector<int> order(loads.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int group) { return std::pair(-loads[group], group); });
  for (const int group : order) {
    Zone& emptiest = *std::ranges::min_element(zones, {}, [](const Zone& zone) {
      return std::pair(static_cast<double>(zone.groups.size()) / zone.ranks, zone.heat());
    });
    emptiest.groups.push_back(group);
    emptiest.load += loads[group];
  }
  for (bool swapped = true; swapped;) {
    Zone& hot = *std::ranges::max_element(zones, {}, [](const Zone& zone) { return zone.heat(); });
    swapped = std::ranges::any_of(
        zones, [&](Zone& cool) { return &cool != &hot && swap_pair(hot, cool, loads); });
  }
  return zones;
}

/// Shares out the slots so that all ranks' differ by at most one. False where they cannot.
bool deal_slots(std::span<Zone> zones, int group_size, int ranks, int slots) {
  const auto experts = [&](const Zone& zone) {
    return group_size * static_cast<int>(zone.groups.size());
  };
  const auto room = [&](const Zone& zone) {
    return (zone.ranks * std::min((slots + ranks - 1) / ranks, experts(zone))) - zone.slots;
  };
  int left = slots;
  for (Zone& zone : zones) {
    zone.slots = std::max(slots / ranks * zone.ranks, experts(zone));
    if (room(zone) < 0) return false;
    left -= zone.slots;
  }
  for (; left > 0; --left) {
    Zone& neediest = *std::ranges::max_element(
        zones, {}, [&](const Zone& zone) { return room(zone) > 0 ? zone.load / zone.slots : -1; });
    if (room(neediest) == 0) return false;
    ++neediest.slots;
  }
  return left == 0;
}

/// How many of `hosts` a token visits, if they share the first `experts` in proportion to ranks.
double visits(const Routing& routing, int experts, std::span<const int> hosts) {
  const int ranks = count_ranks(kOperation, hosts);
  double sum = 0;
  int before = 0;
  for (const int size : hosts) {
    const int first = experts * before / ranks;
    before += size;
    sum += reach(routing, first, (experts * before / ranks) - first);
  }
  return sum;
}

struct Grouped {
  Assignment placement;
  double visits = 0;
};

std::optional<Grouped> keep_groups(std::span<const double> counts, const Routing& routing,
                                   std::span<const int> hosts, int slots) {
  const int size = routing.experts / routing.groups;
  std::vector<double> loads(routing.groups);
  for (int expert = 0; expert < routing.experts; ++expert) loads[expert / size] += counts[expert];
  std::vector<Zone> zones = deal_groups(loads, hosts);
  if (!deal_slots(zones, size, count_ranks(kOperation, hosts), slots)) return std::nullopt;

  Grouped grouped;
  for (Zone& zone : zones) {
    std::ranges::sort(zone.groups);
    const auto global = [&](int i) { return (zone.groups[i / size] * size) + (i % size); };
    std::vector<double> own(zone.groups.size() * size);
    for (int i = 0; i < std::ssize(own); ++i) own[i] = counts[global(i)];
    for (auto& experts : spread(own, zone.ranks, zone.slots, kSteps / std::ssize(zones))) {
      std::ranges::transform(experts, experts.begin(), global);
      grouped.placement.push_back(std::move(experts));
    }
    grouped.visits += visits(routing, static_cast<int>(own.size()), zone.hosts);
  }
  return grouped;
}

void check_current(const Assignment& current, int experts, int ranks) {
  if (std::ssize(current) != ranks) {
    refuse(kOperation, "current must have a list for each of ", ranks, " ranks, got ",
           current.size());
  }
  for (int rank = 0; rank < ranks; ++rank) {
    std::set<int> seen;
    for (const int expert : current[rank]) {
      require_range(kOperation, "an id in current", expert, 0, experts - 1);
      if (!seen.insert(expert).second) {
        refuse(kOperation, "current must give a rank each expert once, but rank ", rank,
               " has expert ", expert, " twice");
      }
    }
  }
}

Balanced from_current(std::span<const double> counts, const Assignment& current,
                      const BalanceOptions& options) {
  const int experts = static_cast<int>(counts.size());
  const int slots = experts + options.spare_slots;
  RebalanceOptions rules{slots, options.max_moves.value_or(slots), kSteps / 4, {}, 1};
  require_range(kOperation, "max_moves", rules.max_moves, 0, INT32_MAX);
  if (options.groups > 1 && options.hosts.size() > 1) {
    rules.group_size = experts / options.groups;
    for (int host = 0; host < std::ssize(options.hosts); ++host) {
      rules.host_of_rank.insert(rules.host_of_rank.end(), options.hosts[host], host);
    }
  }
  Balanced found{rebalance(counts, current, rules)};
  found.moves = count_moves(current, found.placement);
  if (found.moves > rules.max_moves) {
    refuse(kOperation, "max_moves must be at least ", found.moves, ", which it takes to fill ",
           slots, " slots evenly and with every expert, got ", rules.max_moves);
  }
  std::set<std::pair<int, int>> groups_on_hosts;
  for (std::size_t rank = 0; rank < rules.host_of_rank.size(); ++rank) {
    for (const int expert : found.placement[rank]) {
      groups_on_hosts.emplace(expert / rules.group_size, rules.host_of_rank[rank]);
    }
  }
  found.groups_kept =
      groups_on_hosts.size() == std::max<std::size_t>(options.groups, options.hosts.size());
  return found;
}

}  // namespace

Balanced balance(std::span<const double> counts, const BalanceOptions& options) {
  require_range(kOperation, "the number of counts", counts.size(), 1, kMaxBalancedExperts);
  const int experts = static_cast<int>(counts.size());
  for (int i = 0; i < experts; ++i) {
    require_range(kOperation, ("the count of expert " + std::to_string(i)).c_str(), counts[i], 0,
                  1e19);
  }
  const int ranks = count_ranks(kOperation, options.hosts);
  require_range(kOperation, "ranks", ranks, 1, kMaxBalancedRanks);
  require_range(kOperation, "spare_slots", options.spare_slots, 0, kMaxSpareSlots);
  if (const int most = experts * (ranks - 1); options.spare_slots > most) {
    refuse(kOperation, "spare_slots must be at most ", most,
           ", with which every rank holds every expert, got ", options.spare_slots);
  }
  require_range(kOperation, "groups", options.groups, 1, kMaxGroups);
  const Routing routing{experts, options.top_k, options.groups, options.top_groups};
  check(kOperation, routing);
  if (options.current) {
    check_current(*options.current, experts, ranks);
    return from_current(counts, *options.current, options);
  }
  if (options.max_moves) refuse(kOperation, "max_moves needs current, the placement to move from");

  const int slots = experts + options.spare_slots;
  Assignment anywhere = spread(counts, ranks, slots, kSteps);
  if (routing.groups > 1 && options.hosts.size() > 1) {
    const auto hottest = [&](const Assignment& placement) {
      return std::ranges::max(rank_loads(counts, placement));
    };
    // A placement that ignores the groups scatters them, and then any routing acts as plain top-k.
    const double scattered = visits({experts, routing.top_k}, experts, options.hosts);
    std::optional<Grouped> grouped = keep_groups(counts, routing, options.hosts, slots);
    if (grouped && grouped->visits * hottest(grouped->placement) < scattered * hottest(anywhere)) {
      return {std::move(grouped->placement), true};
    }
  }
  return {std::move(anywhere), false};
}

}  // namespace tokenferry::plan
