#include "kv/cache/eviction.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <random>
#include <vector>

#include "kv/cache/index.hpp"
#include "kv/cache/replay.hpp"

namespace tokenferry::kv {
namespace {

constexpr int kPrompts = 60;  // In a working set.
constexpr int kLength = 4;

/// Prompts of `kLength` chunks that share none.
Replay replay_of(const std::vector<int>& prompts) {
  std::vector<std::int32_t> ids;
  for (const int prompt : prompts) ids.insert(ids.end(), kLength, prompt);
  return {ids, std::vector<std::int32_t>(prompts.size(), kLength)};
}

/// Hits over LRU's, in points of the chunks looked up.
double lead(const Replay& replay, std::int64_t capacity) {
  return 100.0 * static_cast<double>(replay.hits(capacity) - replay.lru_hits(capacity)) /
         static_cast<double>(replay.chunks());
}

/// In a short run and a long one, at capacities on both sides of the working set.
void expect_close_to_lru(const std::vector<int>& prompts) {
  for (const auto count : {std::ssize(prompts) / 5, std::ssize(prompts)}) {
    const Replay replay = replay_of({prompts.begin(), prompts.begin() + count});
    for (const int room : {3, kPrompts / 2, kPrompts - 1, kPrompts, kPrompts + 2, 2 * kPrompts})
      EXPECT_GE(lead(replay, room * kLength), -0.9) << count << " prompts, room for " << room;
  }
}

/// Each prompt comes back once, after `distance` others.
std::vector<int> used_twice(int first, int count, int distance) {
  std::vector<int> prompts;
  for (int i = 0; i < count; ++i) {
    prompts.push_back(first + i);
    if (i >= distance / 2) prompts.push_back(first + i - (distance / 2));
  }
  return prompts;
}

std::vector<int> cyclic(int count, int period) {
  std::vector<int> prompts(count);
  for (int i = 0; i < count; ++i) prompts[i] = i % period;
  return prompts;
}

TEST(Eviction, KeepsPopularPrefixes) {
  std::mt19937 random(1);
  std::vector<double> sums{1};
  for (int rank = 2; rank <= 10 * kPrompts; ++rank) sums.push_back(sums.back() + (1.0 / rank));
  std::vector<int> prompts(1500);
  for (int& prompt : prompts) {
    const double drawn = static_cast<double>(random()) * 0x1p-32 * sums.back();
    prompt = static_cast<int>(std::ranges::lower_bound(sums, drawn) - sums.begin());
  }
  expect_close_to_lru(prompts);
  EXPECT_GT(lead(replay_of(prompts), kPrompts * kLength / 2), 3);
}

TEST(Eviction, KeepsPartOfALoopThatDoesNotFit) {
  expect_close_to_lru(cyclic(1000, kPrompts));
  const Replay replay = replay_of(cyclic(2000, kPrompts));
  EXPECT_EQ(replay.lru_hits(kPrompts * kLength / 2), 0);
  EXPECT_GT(lead(replay, kPrompts * kLength / 2), 20);
}

TEST(Eviction, FollowsAWorkingSetThatShifts) {
  std::mt19937 random(2);
  std::vector<int> prompts(1500);
  for (int i = 0; i < std::ssize(prompts); ++i)
    prompts[i] = (i / 250 * kPrompts) + static_cast<int>(random() % kPrompts);
  expect_close_to_lru(prompts);
}

TEST(Eviction, WaitsForPromptsThatAreUsedTwice) {
  expect_close_to_lru(used_twice(0, 500, kPrompts - 2));
}

TEST(Eviction, StaysCloseToLruWhenWhatItLearnedTurnsFalse) {
  // At first a new prompt never comes back and a known one always does. Then it is the reverse.
  std::vector<int> prompts(600);
  for (int i = 0; i < std::ssize(prompts); ++i) prompts[i] = i % 2 == 0 ? i / 2 % 25 : 25 + i;
  std::ranges::copy(used_twice(1000, 200, kPrompts - 2), std::back_inserter(prompts));
  expect_close_to_lru(prompts);
}

TEST(Eviction, StaysCloseToLruOnTreesOfPrompts) {
  std::mt19937 random(3);
  for (int round = 0; round < 20; ++round) {
    std::vector<std::vector<std::int32_t>> prompts(1);
    std::vector<std::int32_t> ids;
    std::vector<std::int32_t> lengths;
    for (int i = 0; i < 200; ++i) {
      auto prompt = prompts[i - (random() % std::min(i + 1, 5 + round))];
      prompt.resize(random() % (prompt.size() + 1));
      prompt.insert(prompt.end(), random() % 12, i);
      ids.insert(ids.end(), prompt.begin(), prompt.end());
      lengths.push_back(static_cast<std::int32_t>(prompt.size()));
      prompts.push_back(prompt);
    }
    EXPECT_GE(lead({ids, lengths}, 5 + (4 * round)), -0.9) << round;
  }
}

TEST(Replay, TellsChunksApartByTheirPrefixAndCountsLruHits) {
  const Replay replay(std::vector{1, 2, 3, 9, 2, 1, 2, 3}, std::vector{3, 2, 3});
  EXPECT_EQ(replay.distinct_chunks(), 5);
  for (const auto& [capacity, hits] : {std::pair{0, 0}, {2, 0}, {3, 1}, {4, 2}, {5, 3}, {99, 3}}) {
    EXPECT_EQ(replay.lru_hits(capacity), hits);
    EXPECT_EQ(replay.hits(capacity), hits);
  }
}

/// An index of prompts with one chunk each, as a server would use it.
struct Outcomes {
  static constexpr std::int64_t kRoom = 100;
  static constexpr std::int64_t kBytes = 64;
  std::shared_ptr<Index> index = std::make_shared<Index>(kRoom * kBytes);

  static std::array<Key, 1> keys(int prompt) {
    std::array<Key, 1> keys{};
    std::memcpy(keys[0].data(), &prompt, sizeof prompt);
    return keys;
  }
  [[nodiscard]] bool has(int prompt, Use use) const {
    return index->find(keys(prompt), use)->size() == 1;
  }
  void save(int prompt) const {
    const auto lease = index->find(keys(prompt), Use::transfer);
    if (lease->size() == 1) return;
    if (const auto room = index->reserve(kBytes)) index->insert(*lease, keys(prompt), {{*room}});
  }
  [[nodiscard]] int hits(const std::vector<int>& prompts, Use use) const {
    int count = 0;
    for (const int prompt : prompts) {
      if (has(prompt, use)) ++count;
      save(prompt);
    }
    return count;
  }
};

TEST(Eviction, LearnsFromLookupsAlone) {
  const auto loop = cyclic(3000, 150);
  EXPECT_GT(Outcomes().hits(loop, Use::lookup), 500);
  EXPECT_EQ(Outcomes().hits(loop, Use::transfer), 0);
}

TEST(Eviction, TakesRepeatedQuestionsAboutAWaitingPromptAsOne) {
  const Outcomes served;
  for (int ask = 0; ask < 5; ++ask) EXPECT_FALSE(served.has(7, Use::lookup));
  served.save(7);
  EXPECT_EQ(served.index->survey().at(0).standing & 0xff, 1U);
  EXPECT_TRUE(served.has(7, Use::lookup));
  EXPECT_EQ(served.index->survey().at(0).standing & 0xff, 2U);
}

TEST(Eviction, SparesWhatWasJustSavedAndWhatIsLeased) {
  const Outcomes served;
  served.save(-1);
  const auto lease = served.index->find(Outcomes::keys(-1), Use::lookup);
  int last = -1;
  for (const int prompt : cyclic(3000, 150)) {  // Where the newest is worth least.
    if (!served.has(prompt, Use::lookup)) served.save(prompt);
    ASSERT_TRUE(served.has(std::exchange(last, prompt), Use::transfer));
  }
  EXPECT_TRUE(served.has(-1, Use::lookup));
}

TEST(Eviction, RemembersABoundedNumberOfGhosts) {
  constexpr int kRoom = 200;
  Eviction eviction(kRoom);
  std::deque<Eviction::Entry> entries;
  for (int prompt = 0; prompt < 10'000; ++prompt) {
    eviction.look_up({}, Outcomes::keys(prompt));
    if (prompt % 2 == 1) continue;  // Some are never saved.
    if (std::ssize(entries) >= kRoom) {
      ASSERT_NE(eviction.evict(), nullptr);
    }
    eviction.add(entries.emplace_back(), nullptr, prompt, 1);
    eviction.release(entries.back());
  }
  EXPECT_GT(eviction.ghosts(), kRoom);
  EXPECT_LT(eviction.ghosts(), 15 * kRoom);
}

}  // namespace
}  // namespace tokenferry::kv
