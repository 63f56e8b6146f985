#include "kv/cache/reuse.hpp"

#include <algorithm>

namespace tokenferry::kv {
namespace {

/// What is left of the evidence after an epoch.
constexpr double kRetained = 0.995;
/// A kind differs from the average as far as its evidence outweighs this many prompts.
constexpr double kDoubtOfKind = 4;
/// The same for one age of a kind, against the kind as a whole.
constexpr double kDoubtOfAge = 32;

/// Stops short of subnormal numbers, which are slow.
double faded(double count) { return count < 1e-6 ? 0 : count * kRetained; }

}  // namespace

void Reuse::join(Cohort cohort) {
  if (watches(cohort)) ++kinds_[cohort.kind].members[cohort.epoch % kAges];
}

void Reuse::leave(Cohort cohort) {
  if (watches(cohort)) --kinds_[cohort.kind].members[cohort.epoch % kAges];
}

void Reuse::came_back(Cohort cohort) {
  if (!watches(cohort)) return;
  leave(cohort);
  ++kinds_[cohort.kind].reached[now_ - cohort.epoch];
  ++kinds_[cohort.kind].returned[now_ - cohort.epoch];
}

void Reuse::advance() {
  ByAge reached{};
  ByAge returned{};
  for (Kind& kind : kinds_) {
    for (int age = 0; age < kAges; ++age) {
      const auto waiting = static_cast<double>(kind.members[(now_ - age) % kAges]);
      kind.reached[age] = faded(kind.reached[age] + waiting);
      kind.returned[age] = faded(kind.returned[age]);
      reached[age] += kind.reached[age];
      returned[age] += kind.returned[age];
    }
    kind.members[(now_ + 1) % kAges] = 0;
  }
  ++now_;
  prompts_ = faded(prompts_);
  revise(reached, returned);
}

/// From the sums over all kinds.
void Reuse::revise(const ByAge& reached, const ByAge& returned) {
  ByAge average{};
  double returns = 0;
  for (int age = 0; age < kAges; ++age) {
    average[age] = returned[age] / (reached[age] + 1);
    returns += returned[age];
  }
  const double prompt = (returns + 1) / (prompts_ + 1);  // In chunks.
  for (Kind& kind : kinds_) {
    double seen = kDoubtOfKind * prompt;
    double expected = seen;
    for (int age = 0; age < kAges; ++age) {
      seen += kind.returned[age];
      expected += kind.reached[age] * average[age];
    }
    ByAge chance{};
    for (int age = 0; age < kAges; ++age) {
      const double guess = average[age] * seen / expected;
      const double doubt = kDoubtOfAge * prompt;
      chance[age] = std::min(
          1.0, guess * (kind.returned[age] + doubt) / ((kind.reached[age] * guess) + doubt));
    }
    kind.worth = worth_of(chance);
  }
}

/// From the chance of coming back at each age. Going from old to young, an age takes in the
/// stretches after it for as long as they raise its ratio of hits to room.
Reuse::ByAge Reuse::worth_of(const ByAge& chance) {
  struct Stretch {
    double hits;
    double room;
    double left;  // The share of its chunks that is still waiting at its end.
  };
  std::array<Stretch, kAges> later{};
  int count = 0;
  ByAge worth{};
  for (int age = kAges - 1; age >= 0; --age) {
    Stretch own{chance[age], 1, 1 - chance[age]};
    while (count > 0 && later[count - 1].hits * own.room > own.hits * later[count - 1].room) {
      const Stretch& next = later[--count];
      own = {own.hits + (own.left * next.hits), own.room + (own.left * next.room),
             own.left * next.left};
    }
    later[count++] = own;
    worth[age] = own.hits / own.room;
  }
  return worth;
}

}  // namespace tokenferry::kv
