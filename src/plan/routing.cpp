#include "plan/routing.hpp"

#include <algorithm>

#include "core/check.hpp"

namespace tokenferry::plan {
namespace {

constexpr int kMaxExperts = 1 << 24;
constexpr int kMaxTopK = 32;

/// The chance that `draws` of `pool` things, none twice, avoid `marked` of them.
double avoid(int pool, int marked, int draws) {
  if (draws > pool - marked) return 0;
  double chance = 1;
  for (int i = 0; i < draws; ++i) chance *= static_cast<double>(pool - marked - i) / (pool - i);
  return chance;
}

}  // namespace

void check(const char* operation, const Routing& routing) {
  const auto [experts, top_k, groups, top_groups] = routing;
  require_range(operation, "experts", experts, 1, kMaxExperts);
  require_range(operation, "top_k", top_k, 1, std::min(experts, kMaxTopK));
  if (groups < 1 || experts % groups != 0) {
    refuse(operation, "groups must divide the ", experts, " experts, got ", groups);
  }
  require_range(operation, "top_groups", top_groups, 1, std::min(groups, top_k));
  if (const int pool = experts / groups * top_groups; top_k > pool) {
    refuse(operation, "top_k must be at most the ", pool, " experts of top_groups, got ", top_k);
  }
}

double reach(const Routing& routing, int first, int count) {
  if (count == 0) return 0;
  // The run is the end of one group, some whole groups, and the start of another.
  const int size = routing.experts / routing.groups;
  const int head = std::min(count, (size - (first % size)) % size);
  const int tail = (count - head) % size;
  const int touched = ((count - head) / size) + (head > 0 ? 1 : 0) + (tail > 0 ? 1 : 0);

  // The chance to pick, of the touched groups, just those with these parts, and still miss the run.
  const auto miss_with = [&routing, size, touched](std::initializer_list<int> parts) {
    double chance = 1;
    int picked = 0;
    int marked = 0;
    for (const int part : parts) {
      if (part == 0 || picked == routing.top_groups) return 0.0;
      chance *= static_cast<double>(routing.top_groups - picked) / (routing.groups - picked);
      chance *= static_cast<double>(size - part) / size;
      marked += part;
      ++picked;
    }
    return chance * avoid(routing.groups - picked, touched - picked, routing.top_groups - picked) *
           avoid(routing.top_groups * (size - 1), marked, routing.top_k - routing.top_groups);
  };
  return 1 - (miss_with({}) + miss_with({head}) + miss_with({tail}) + miss_with({head, tail}));
}

}  // namespace tokenferry::plan
