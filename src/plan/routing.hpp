#pragma once

namespace tokenferry::plan {

/// How a token picks its experts, with no expert favoured. The experts form `groups` equal,
/// contiguous groups. A token picks `top_groups` of them and one expert in each, since a group wins
/// by its best experts, and then the rest of its `top_k` anywhere in those groups.
///
/// One group is plain top-k. DeepSeek-V3 is top-8 in 4 of 8 groups, Pangu Pro MoE top-8 in 8 of 8.
struct Routing {
  int experts = 0;
  int top_k = 0;
  int groups = 1;
  int top_groups = 1;
};

void check(const char* operation, const Routing& routing);

/// The chance that a token picks at least one of the experts [first, first + count).
double reach(const Routing& routing, int first, int count);

}  // namespace tokenferry::plan
