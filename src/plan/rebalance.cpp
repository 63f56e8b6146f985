#include "plan/rebalance.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <set>
#include <tuple>
#include <utility>

namespace tokenferry::plan {
namespace {

/// Below `kEvenEnough`, so that the noise of the next counts does not cause further moves.
constexpr double kAim = 1.01;
/// What a move must pay: reloading every slot would have to cool the hottest rank by this much of
/// the mean.
constexpr double kPriceOfAllSlots = 0.25;
constexpr int kDescents = 24;
constexpr int kNoExpert = -1;

/// On `rank`, the expert `in` takes the slot of `out`. Either may be `kNoExpert`.
struct SlotEdit {
  int rank = 0;
  int out = kNoExpert;
  int in = kNoExpert;
};
using SlotEdits = std::array<SlotEdit, 2>;

/// A placement under change, with its loads as multiples of the mean.
class Draft {
 public:
  Draft(std::span<const double> shares, const Assignment& current)
      : shares_(shares), held_(current), holders_(shares.size()), loads_(current.size()) {
    for (int rank = 0; rank < ranks(); ++rank) {
      for (const int expert : held_[rank]) holders_[expert].push_back(rank);
    }
    first_holders_ = holders_;
    for (int expert = 0; expert < experts(); ++expert) add_load(expert, 1);
  }

  [[nodiscard]] int ranks() const { return static_cast<int>(held_.size()); }
  [[nodiscard]] int experts() const { return static_cast<int>(shares_.size()); }
  [[nodiscard]] int moves() const { return moves_; }
  [[nodiscard]] const Assignment& held() const { return held_; }
  [[nodiscard]] int size(int rank) const { return static_cast<int>(held_[rank].size()); }
  [[nodiscard]] int copies(int expert) const { return static_cast<int>(holders_[expert].size()); }
  [[nodiscard]] double weight(int expert) const {
    return shares_[expert] / std::max(copies(expert), 1);
  }
  [[nodiscard]] double load(int rank) const { return loads_[rank]; }
  [[nodiscard]] double hottest() const { return std::ranges::max(loads_); }
  [[nodiscard]] bool holds(int rank, int expert) const { return among(holders_[expert], rank); }

  void apply(const SlotEdit& edit) {
    if (edit.out != kNoExpert) {
      add_load(edit.out, -1);
      std::erase(holders_[edit.out], edit.rank);
      std::erase(held_[edit.rank], edit.out);
      add_load(edit.out, 1);
    }
    if (edit.in != kNoExpert) {
      add_load(edit.in, -1);
      holders_[edit.in].push_back(edit.rank);
      held_[edit.rank].push_back(edit.in);
      add_load(edit.in, 1);
    }
    moves_ += cost(edit);
  }

  /// The moves that `edit` adds. An expert that returns to its rank takes one back.
  [[nodiscard]] int cost(const SlotEdit& edit) const {
    const auto is_new = [&](int expert) {
      return expert != kNoExpert && !among(first_holders_[expert], edit.rank) ? 1 : 0;
    };
    return is_new(edit.in) - is_new(edit.out);
  }

  /// Calls `change(rank, by)` for the loads that `edits` would change, maybe twice for a rank.
  template <class Change>
  void preview(const SlotEdits& edits, const Change& change) const {
    const std::array touched{edits[0].out, edits[0].in, edits[1].out, edits[1].in};
    for (const auto* at = touched.begin(); at != touched.end(); ++at) {
      const int expert = *at;
      if (expert == kNoExpert || std::find(touched.begin(), at, expert) != at) continue;
      int after = copies(expert);
      for (const SlotEdit& edit : edits) {
        after += (edit.in == expert ? 1 : 0) - (edit.out == expert ? 1 : 0);
      }
      const double each = shares_[expert] / after;
      if (after != copies(expert)) {
        for (const int rank : holders_[expert]) change(rank, each - weight(expert));
      }
      for (const SlotEdit& edit : edits) {
        if (edit.in == expert) change(edit.rank, each);
        if (edit.out == expert) change(edit.rank, -each);
      }
    }
  }

 private:
  static bool among(const std::vector<int>& list, int item) {
    return std::ranges::find(list, item) != list.end();
  }
  void add_load(int expert, double sign) {
    for (const int rank : holders_[expert]) loads_[rank] += sign * weight(expert);
  }

  std::span<const double> shares_;
  Assignment held_;
  Assignment holders_;
  Assignment first_holders_;
  std::vector<double> loads_;
  int moves_ = 0;
};

/// 0 to `count` - 1 by rising key, and ties in their own order.
template <class Key>
std::vector<int> ranked_by(int count, const Key& key) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int i) { return std::pair(key(i), i); });
  return order;
}

/// Which hosts have each routing group.
class GroupHosts {
 public:
  GroupHosts(const Assignment& current, const RebalanceOptions& options) : options_(options) {
    for (std::size_t rank = 0; rank < options.host_of_rank.size(); ++rank) {
      for (const int expert : current[rank]) found_.insert(pair_of(rank, expert));
    }
  }

  [[nodiscard]] bool allows(int rank, int expert) const {
    return found_.empty() || expert == kNoExpert || found_.contains(pair_of(rank, expert));
  }

 private:
  [[nodiscard]] std::pair<int, int> pair_of(std::size_t rank, int expert) const {
    return {options_.host_of_rank[rank], expert / options_.group_size};
  }

  const RebalanceOptions& options_;
  std::set<std::pair<int, int>> found_;
};

/// Gives every expert a rank and every rank its number of slots. Copies give way first, since
/// dropping one moves nothing.
void repair(Draft& draft, int slots, const GroupHosts& hosts) {
  const int ranks = draft.ranks();
  const auto cheapest = [&](int rank) {
    return std::ranges::min(draft.held()[rank], {}, [&](int expert) {
      return std::tuple(draft.copies(expert) == 1, draft.weight(expert), expert);
    });
  };
  const auto unique = [&](int rank) {
    return std::ranges::count_if(draft.held()[rank], [&](int i) { return draft.copies(i) == 1; });
  };
  std::vector<int> sizes(ranks, slots / ranks);
  const auto fullest = ranked_by(ranks, [&](int rank) {
    return std::tuple(draft.size(rank) <= slots / ranks, -unique(rank), draft.load(rank));
  });
  for (int i = 0; i < slots % ranks; ++i) ++sizes[fullest[i]];
  for (int rank = 0; rank < ranks; ++rank) {
    while (draft.size(rank) > sizes[rank]) draft.apply({rank, cheapest(rank), kNoExpert});
  }

  const auto is_full = [&](int rank) { return draft.size(rank) == sizes[rank]; };
  for (const int expert : ranked_by(draft.experts(), [&](int i) { return -draft.weight(i); })) {
    if (draft.copies(expert) > 0) continue;
    const int rank = ranked_by(ranks, [&](int i) {
      return std::tuple(unique(i) == sizes[i], is_full(i), !hosts.allows(i, expert), draft.load(i));
    })[0];
    draft.apply({rank, is_full(rank) ? cheapest(rank) : kNoExpert, expert});
  }
  for (const int rank : ranked_by(ranks, [&](int i) { return draft.load(i); })) {
    while (!is_full(rank)) {
      const auto worst = [&](int i) {
        return std::tuple(draft.holds(rank, i), !hosts.allows(rank, i), -draft.weight(i));
      };
      int best = 0;
      for (int i = 1; i < draft.experts(); ++i) best = worst(i) < worst(best) ? i : best;
      draft.apply({rank, kNoExpert, best});
    }
  }
}

/// Cools hot ranks, each time by the edits that gain the most for their moves.
class Descent {
 public:
  /// Descents differ in the load above which a rank counts as hot, and in a seeded noise on gains.
  Descent(Draft start, const GroupHosts& hosts, int max_moves, int number, std::int64_t& steps)
      : draft_(std::move(start)),
        hosts_(hosts),
        max_moves_(max_moves),
        level_(1 + (0.01 * ((number + 1) % 4))),
        noise_(number < 4 ? 0 : 0.3),
        random_(number + 1),
        steps_(steps),
        changes_(draft_.ranks()) {}

  [[nodiscard]] const Draft& draft() const { return draft_; }

  /// False once no edit gains anything.
  bool advance() {
    best_gain_ = 0;
    lightest_ = ranked_by(draft_.experts(), [&](int i) { return draft_.weight(i); });
    steps_ -= draft_.experts() + draft_.ranks();
    for (const int hot : ranked_by(draft_.ranks(), [&](int i) { return -draft_.load(i); })) {
      if (best_gain_ > 0 || steps_ <= 0 || draft_.load(hot) <= level_) break;
      for (const int expert : draft_.held()[hot]) {
        if (steps_ > 0) try_to_relieve(hot, expert);
      }
    }
    if (best_gain_ == 0) return false;
    for (const SlotEdit& edit : best_) draft_.apply(edit);
    return true;
  }

 private:
  void try_to_relieve(int hot, int expert) {
    if (draft_.copies(expert) > 1) {
      for (const int other : lightest_) consider({hot, expert, other}, {});
    }
    for (int rank = 0; rank < draft_.ranks(); ++rank) {
      if (draft_.holds(rank, expert)) continue;
      if (draft_.size(rank) < draft_.size(hot)) {
        consider({hot, expert, kNoExpert}, {rank, kNoExpert, expert});
      }
      for (const int other : draft_.held()[rank]) {
        const SlotEdit there{rank, other, expert};
        consider({hot, expert, other}, there);
        if (draft_.copies(other) == 1) continue;
        consider(there, {});
        // The expert leaves for a spare slot, and a copy of a light one fills its own.
        for (int i = 0; i < std::min(draft_.experts(), 3); ++i) {
          consider({hot, expert, lightest_[i]}, there);
        }
      }
    }
  }

  void consider(const SlotEdit& first, const SlotEdit& second) {
    --steps_;
    const SlotEdits edits{first, second};
    for (const SlotEdit& edit : edits) {
      if (edit.in != kNoExpert && draft_.holds(edit.rank, edit.in)) return;
    }
    changed_.clear();
    draft_.preview(edits, [&](int rank, double by) {
      changed_.push_back(rank);
      changes_[rank] += by;
    });
    steps_ -= std::ssize(changed_) / 4;
    double gain = 0;
    for (const int rank : changed_) {
      const double load = draft_.load(rank);
      gain += excess(load) - excess(load + std::exchange(changes_[rank], 0));
    }
    if (gain < 1e-9) return;  // Less may be rounding, and could go round in a circle.
    const int cost = draft_.cost(first) + draft_.cost(second);
    gain *= (1 - (noise_ * static_cast<double>(random_() % 1024) / 1024)) / std::max(cost * 2, 1);
    if (gain > best_gain_ && draft_.moves() + cost <= max_moves_ &&
        hosts_.allows(first.rank, first.in) && hosts_.allows(second.rank, second.in)) {
      best_gain_ = gain;
      best_ = edits;
    }
  }

  [[nodiscard]] double excess(double load) const {
    const double over = std::max(load - level_, 0.0);
    return over * (over + 0.05);
  }

  Draft draft_;
  const GroupHosts& hosts_;
  int max_moves_;
  double level_;
  double noise_;
  std::minstd_rand random_;
  std::int64_t& steps_;
  std::vector<int> lightest_;
  std::vector<int> changed_;
  std::vector<double> changes_;
  SlotEdits best_;
  double best_gain_ = 0;
};

}  // namespace

Assignment rebalance(std::span<const double> counts, const Assignment& current,
                     const RebalanceOptions& options) {
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  std::vector<double> shares(counts.begin(), counts.end());
  for (double& share : shares) {
    share = total > 0 ? share / total * static_cast<double>(current.size()) : 0;
  }
  const GroupHosts hosts(current, options);
  Draft start(shares, current);
  repair(start, options.slots, hosts);

  const auto score = [&](const Draft& draft) {
    return std::max(draft.hottest(), kAim) + (kPriceOfAllSlots * draft.moves() / options.slots);
  };
  Assignment best = start.held();
  double best_score = score(start);
  std::int64_t steps = start.hottest() > kEvenEnough ? options.steps : 0;
  for (int number = 0; number < kDescents && steps > 0; ++number) {
    Descent descent(start, hosts, options.max_moves, number, steps);
    while (descent.draft().hottest() > kAim && descent.advance()) {
      if (const double reached = score(descent.draft()); reached < best_score) {
        best_score = reached;
        best = descent.draft().held();
      }
    }
  }

  // An expert that stays keeps its slot, so the caller overwrites only the slots that change.
  for (std::size_t rank = 0; rank < best.size(); ++rank) {
    std::set<int> unplaced(best[rank].begin(), best[rank].end());
    std::vector<int> slots = current[rank];
    slots.resize(best[rank].size(), kNoExpert);
    for (int& expert : slots) expert = unplaced.erase(expert) > 0 ? expert : kNoExpert;
    for (int& expert : slots) {
      if (expert == kNoExpert) expert = unplaced.extract(unplaced.begin()).value();
    }
    best[rank] = std::move(slots);
  }
  return best;
}

int count_moves(const Assignment& before, const Assignment& after) {
  int moves = 0;
  for (std::size_t rank = 0; rank < after.size(); ++rank) {
    const std::set<int> had(before.at(rank).begin(), before.at(rank).end());
    for (const int expert : after[rank]) moves += had.contains(expert) ? 0 : 1;
  }
  return moves;
}

}  // namespace tokenferry::plan
