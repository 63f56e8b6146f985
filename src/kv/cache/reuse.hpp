#pragma once

#include <array>
#include <cstdint>

namespace tokenferry::kv {

/// Learns how soon chunks are looked up again, by their kind and the time since their last use.
///
/// Time is counted in epochs. Chunks of one kind that were last used in one epoch are a cohort.
class Reuse {
 public:
  static constexpr int kKinds = 28;
  /// Nothing is learned about a chunk after this many epochs.
  static constexpr int kAges = 64;

  struct Cohort {
    std::int64_t epoch = 0;
    int kind = 0;
  };

  [[nodiscard]] std::int64_t now() const { return now_; }
  [[nodiscard]] bool watches(Cohort cohort) const { return now_ - cohort.epoch < kAges; }

  void join(Cohort cohort);
  /// The chunk is no longer watched, which says nothing of whether it would have come back.
  void leave(Cohort cohort);
  /// The chunk was looked up, and leaves its cohort.
  void came_back(Cohort cohort);
  /// Chunks come back a prompt at a time, so it takes many to make one piece of evidence.
  void count_prompt() { ++prompts_; }

  /// Ends an epoch, and revises `worth`.
  void advance();

  /// Hits for each epoch of room, if the chunk is kept for as long as pays best. Zero at first.
  [[nodiscard]] double worth(Cohort cohort) const {
    return watches(cohort) ? kinds_[cohort.kind].worth[now_ - cohort.epoch] : 0;
  }

 private:
  using ByAge = std::array<double, kAges>;
  struct Kind {
    std::array<std::int64_t, kAges> members{};  // By epoch, in a ring.
    ByAge reached{};                            // How many chunks got this old,
    ByAge returned{};                           // and how many of them came back then.
    ByAge worth{};
  };

  void revise(const ByAge& reached, const ByAge& returned);
  static ByAge worth_of(const ByAge& chance);

  std::array<Kind, kKinds> kinds_{};
  std::int64_t now_ = kAges;  // Leaves room for the ages of restored chunks.
  double prompts_ = 0;
};

}  // namespace tokenferry::kv
