#include "plan/spread.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <queue>
#include <set>
#include <utility>

namespace tokenferry::plan {
namespace {

/// The search ends this close to what no placement can beat. Counts are noisier than that.
constexpr double kCloseEnough = 1.0002;

/// 0 to `count` - 1 by rising key. Ties keep their order, so every library gives the same result.
template <class Key>
std::vector<int> order_by(std::size_t count, const Key& key) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int i) { return std::pair(key(i), i); });
  return order;
}

/// Puts given numbers of copies on the ranks. Ranks that are a slot short hold one more expert,
/// without tokens, so the rule against holding an expert twice also keeps the slots even.
class Packing {
 public:
  Packing(std::span<const double> counts, std::vector<int> copies, int ranks)
      : held_(ranks), loads_(ranks) {
    for (std::size_t i = 0; i < counts.size(); ++i) weights_.push_back(counts[i] / copies[i]);
    const int slots = std::accumulate(copies.begin(), copies.end(), 0);
    weights_.push_back(0);
    copies.push_back((ranks - (slots % ranks)) % ranks);

    // Heaviest first, in rounds that give each rank one. An expert that spans two rounds has at
    // most `ranks` copies, so the second has enough ranks without it.
    std::vector<int> waiting;
    for (const int expert : order_by(weights_.size(), [&](int i) { return -weights_[i]; })) {
      for (int copy = 0; copy < copies[expert]; ++copy) {
        if (waiting.empty()) waiting = order_by(ranks, [&](int rank) { return loads_[rank]; });
        const auto coolest = std::ranges::find_if(
            waiting, [&](int rank) { return held_[rank].empty() || held_[rank].back() != expert; });
        held_[*coolest].push_back(expert);
        loads_[*coolest] += weights_[expert];
        waiting.erase(coolest);
      }
    }
  }

  [[nodiscard]] double hottest() const { return std::ranges::max(loads_); }

  /// Swaps experts away from the hottest rank until it reaches `goal`, or no swap helps.
  void refine(double goal, std::int64_t& steps) {
    while (steps > 0 && hottest() > goal) {
      const std::vector<int> order = order_by(loads_.size(), [&](int i) { return loads_[i]; });
      steps -= 8 * std::ssize(order);
      const bool swapped = std::any_of(order.begin(), order.end() - 1, [&](int cool) {
        return steps > 0 && swap_pair(order.back(), cool, steps);
      });
      if (!swapped) return;
    }
  }

  [[nodiscard]] Assignment assignment() const {
    Assignment result = held_;
    for (std::vector<int>& experts : result) {
      std::erase(experts, static_cast<int>(weights_.size()) - 1);
      std::ranges::sort(experts);
    }
    return result;
  }

 private:
  /// Makes the swap that brings two ranks closest, if any brings them closer.
  bool swap_pair(int hot, int cool, std::int64_t& steps) {
    const auto holds = [&](int rank, int expert) {
      steps -= std::ssize(held_[rank]);
      return std::ranges::find(held_[rank], expert) != held_[rank].end();
    };
    const double gap = loads_[hot] - loads_[cool];
    double best = loads_[hot] * 1e-9;  // Less may be rounding, and could go round in a circle.
    std::pair<int*, int*> pair{nullptr, nullptr};
    for (int& given : held_[hot]) {
      for (int& taken : held_[cool]) {
        const double moved = weights_[given] - weights_[taken];
        const double gain = std::min(moved, gap - moved);
        if (gain > best && !holds(cool, given) && !holds(hot, taken)) {
          best = gain;
          pair = {&given, &taken};
        }
      }
      steps -= std::ssize(held_[cool]);
      if (steps <= 0) break;
    }
    if (pair.first == nullptr) return false;
    const double moved = weights_[*pair.first] - weights_[*pair.second];
    loads_[hot] -= moved;
    loads_[cool] += moved;
    std::swap(*pair.first, *pair.second);
    return true;
  }

  std::vector<double> weights_;
  Assignment held_;
  std::vector<double> loads_;
};

/// Each spare slot goes to the expert with the heaviest copies, which leaves the heaviest copy as
/// light as it can be.
std::vector<int> copy_the_heaviest(std::span<const double> counts, int ranks, int slots) {
  std::vector<int> copies(counts.size(), 1);
  std::priority_queue<std::pair<double, int>> heaviest;
  for (int i = 0; i < std::ssize(counts); ++i) heaviest.emplace(counts[i], i);
  for (auto used = std::ssize(counts); used < slots; ++used) {
    const int expert = heaviest.top().second;
    heaviest.pop();
    if (++copies[expert] < ranks) heaviest.emplace(counts[expert] / copies[expert], expert);
  }
  return copies;
}

/// Spends the slots that only some ranks have on the coldest experts, where they add the least.
std::vector<int> fill_with_the_coldest(std::span<const double> counts, int ranks, int slots) {
  int left = std::min(slots % ranks, slots - static_cast<int>(counts.size()));
  std::vector<int> copies = copy_the_heaviest(counts, ranks, slots - left);
  for (const int expert : order_by(counts.size(), [&](int i) { return counts[i]; })) {
    const int added = std::min(left, ranks - copies[expert]);
    copies[expert] += added;
    left -= added;
  }
  return copies;
}

/// Numbers of copies that were tried, and the moves of one spare slot that lead on from them.
struct Trial {
  std::vector<int> copies;
  std::vector<int> givers;
  std::vector<int> takers;
  std::size_t moves_made = 0;

  Trial(std::span<const double> counts, const std::vector<int>& tried, int ranks)
      : copies(tried),
        givers(order_by(counts.size(), [&](int i) { return counts[i] / tried[i]; })),
        takers(givers.rbegin(), givers.rend()) {
    std::erase_if(givers, [&](int i) { return copies[i] == 1; });
    std::erase_if(takers, [&](int i) { return copies[i] == ranks; });
  }

  [[nodiscard]] bool exhausted() const { return moves_made == givers.size() * takers.size(); }

  std::vector<int> next() {
    std::vector<int> moved = copies;
    --moved[givers[moves_made % givers.size()]];
    ++moved[takers[moves_made / givers.size()]];
    ++moves_made;
    return moved;
  }
};

}  // namespace

// With few slots a rank, the lightest copies need not add up evenly. So the numbers of copies are
// searched too, always onward from the best so far that has a move left.
Assignment spread(std::span<const double> counts, int ranks, int slots, std::int64_t steps) {
  const std::vector<int> first = copy_the_heaviest(counts, ranks, slots);
  double bound = std::accumulate(counts.begin(), counts.end(), 0.0) / ranks;
  for (std::size_t i = 0; i < counts.size(); ++i) bound = std::max(bound, counts[i] / first[i]);
  const double goal = bound * kCloseEnough;

  std::set<std::vector<int>> seen{first};
  std::multimap<double, Trial> open;
  const auto attempt = [&](const std::vector<int>& copies) {
    Packing packing(counts, copies, ranks);
    steps -= 32 * (slots + ranks);
    packing.refine(goal, steps);
    open.emplace(packing.hottest(), Trial(counts, copies, ranks));
    return packing;
  };
  Packing best = attempt(first);
  const auto consider = [&](std::vector<int> copies) {
    if (const auto [stored, fresh] = seen.insert(std::move(copies)); fresh) {
      Packing packing = attempt(*stored);
      if (packing.hottest() < best.hottest()) best = std::move(packing);
    }
  };
  if (best.hottest() > goal) consider(fill_with_the_coldest(counts, ranks, slots));
  while (steps > 0 && best.hottest() > goal && !open.empty()) {
    Trial& trial = open.begin()->second;
    if (trial.exhausted()) {
      open.erase(open.begin());
      continue;
    }
    steps -= std::ssize(counts);
    consider(trial.next());
  }
  return best.assignment();
}

std::vector<double> rank_loads(std::span<const double> counts, const Assignment& assignment) {
  std::vector<int> copies(counts.size());
  for (const std::vector<int>& experts : assignment) {
    for (const int expert : experts) ++copies.at(expert);
  }
  std::vector<double> loads;
  for (const std::vector<int>& experts : assignment) {
    double& load = loads.emplace_back(0);
    for (const int expert : experts) load += counts[expert] / copies[expert];
  }
  return loads;
}

}  // namespace tokenferry::plan
