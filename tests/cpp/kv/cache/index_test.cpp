#include "kv/cache/index.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <string>

namespace tokenferry::kv {
namespace {

/// A key for each prefix of `path`, a letter a chunk.
std::vector<Key> keys_of(const std::string& path) {
  std::vector<Key> keys;
  Key key{};
  for (std::size_t i = 0; i < path.size(); ++i) {
    key[i] = static_cast<std::byte>(path[i]);
    keys.push_back(key);
  }
  return keys;
}

std::shared_ptr<Lease> store(Index& index, const std::string& path) {
  const auto keys = keys_of(path);
  auto lease = index.find(keys, Use::transfer);
  const auto held = lease->size();
  std::vector<Records> chunks;
  for (auto chunk = held; chunk < std::ssize(keys); ++chunk) {
    if (const auto room = index.reserve(1)) chunks.push_back({*room});
  }
  index.insert(*lease, std::span(keys).subspan(held), chunks);
  return lease;
}

std::int64_t held(Index& index, const std::string& path) {
  return index.find(keys_of(path), Use::lookup)->size();
}

TEST(Index, BeginsByEvictingTheLeastRecentlyUsedFromItsEnd) {
  const auto index = std::make_shared<Index>(6);
  store(*index, "abc");
  store(*index, "def");
  EXPECT_EQ(held(*index, "abc"), 3);
  store(*index, "gh");
  EXPECT_EQ(held(*index, "def"), 1);
  EXPECT_EQ(held(*index, "abc"), 3);
  EXPECT_EQ(index->counts().evicted, 2);
}

TEST(Index, NeverEvictsWhatIsLeased) {
  const auto index = std::make_shared<Index>(4);
  auto lease = store(*index, "abc");
  EXPECT_EQ(store(*index, "xyz")->size(), 1);
  EXPECT_EQ(held(*index, "abc"), 3);
  EXPECT_EQ(index->counts().refused, 2);
  lease.reset();
  EXPECT_EQ(store(*index, "xyz")->size(), 3);
}

TEST(Index, DropsAChunkWithAllThatFollowAndFreesThemAfterTheirLeases) {
  const auto index = std::make_shared<Index>(5);
  store(*index, "abcd");
  auto lease = store(*index, "abx");
  index->drop(*lease, 1);
  EXPECT_EQ(held(*index, "abcd"), 1);
  EXPECT_EQ(store(*index, "pqrs")->size(), 2);
  lease.reset();
  EXPECT_EQ(store(*index, "abcde")->size(), 5);
  EXPECT_EQ(index->counts().stored_bytes, 5);
}

TEST(Index, LeasesAChunkThatAnotherWriterAddedMeanwhile) {
  std::vector<std::int64_t> forgotten;
  const auto index =
      std::make_shared<Index>(Extent{0, 2}, [&](std::int64_t tag) { forgotten.push_back(tag); });
  const auto keys = keys_of("a");
  const auto late = index->find(keys, Use::transfer);
  const Extent room = index->reserve(1).value_or(Extent{});
  store(*index, "a");
  index->insert(*late, keys, {{room}}, std::array<std::int64_t, 1>{7});
  EXPECT_EQ(forgotten, std::vector<std::int64_t>{7});
  EXPECT_EQ(late->records(0)[0].offset, 1);
  EXPECT_EQ(store(*index, "xy")->size(), 1);
}

/// The chunks of "ab", "cd" and "e", tagged from 0, with these standings.
std::vector<Index::Stored> left_behind(const std::array<std::uint64_t, 5>& standings) {
  std::vector<Index::Stored> chunks;
  for (const std::string path : {"a", "ab", "c", "cd", "e"}) {
    const auto i = std::ssize(chunks);
    chunks.push_back(
        {keys_of(path).back(), path.size() == 2 ? i - 1 : -1, {i, 1}, i, standings[i]});
  }
  return chunks;
}

std::vector<std::int64_t> eviction_order(const std::vector<Index::Stored>& chunks) {
  std::vector<std::int64_t> tags;
  const auto index =
      std::make_shared<Index>(Extent{0, 5}, [&](std::int64_t tag) { tags.push_back(tag); });
  index->restore(chunks);
  EXPECT_TRUE(index->reserve(5));
  return tags;
}

TEST(Index, RestoresTheOrderOfUseFromASurvey) {
  const auto index = std::make_shared<Index>(5);
  index->restore(left_behind({}));
  for (const char* path : {"cd", "e", "ab", "c"}) EXPECT_GT(held(*index, path), 0);
  std::array<std::uint64_t, 5> standings{};
  for (const auto [tag, standing] : index->survey()) standings[tag] = standing;
  EXPECT_EQ(eviction_order(left_behind(standings)), (std::vector<std::int64_t>{3, 4, 1, 0, 2}));
}

TEST(Index, KeepsTheStoredEncodingOfAStanding) {
  const auto index = std::make_shared<Index>(5);
  index->restore(left_behind({0x2007, 0x1000, 0x30ff, 0x8000'0000'0000'9902, 0x4001}));
  EXPECT_EQ(held(*index, "e"), 1);
  std::array<std::uint64_t, 5> standings{};
  for (const auto [tag, standing] : index->survey()) standings[tag] = standing;
  EXPECT_EQ(standings, (std::array<std::uint64_t, 5>{0x2007, 0x1001, 0x30ff, 0x102, 0x4102}));
}

TEST(Index, RestoresManyChunksInTheirOrderOfUseAndFindsTheGapsBetween) {
  constexpr std::int64_t kCount = 5000;
  std::mt19937_64 random(5);
  std::vector<std::int64_t> places(kCount);
  std::iota(places.begin(), places.end(), 0);
  std::ranges::shuffle(places, random);
  std::vector<Index::Stored> chunks;
  for (std::int64_t i = 0; i < kCount; ++i) {
    chunks.push_back({{}, -1, {places[i] * 3, 2}, i, random() >> 1});
    std::memcpy(chunks.back().key.data(), &i, sizeof i);
  }
  std::vector<std::uint64_t> evicted;
  const auto index = std::make_shared<Index>(
      Extent{0, kCount * 3}, [&](std::int64_t tag) { evicted.push_back(chunks[tag].standing); });
  index->restore(chunks);
  for (std::int64_t i = 0; i < kCount; ++i)
    ASSERT_EQ(index->reserve(1).value_or(Extent{}).offset % 3, 2);
  EXPECT_TRUE(evicted.empty());
  EXPECT_FALSE(index->reserve(3));
  EXPECT_EQ(std::ssize(evicted), kCount);
  EXPECT_TRUE(std::ranges::is_sorted(evicted));
}

TEST(Index, RestoresAnyStandingsAndStillEvictsFromTheEnd) {
  constexpr std::array<std::uint64_t, 5> kValues{0, 0x1ff, ~0ULL >> 1, 1ULL << 63, ~0ULL};
  std::mt19937 random(4);
  for (int round = 0; round < 100; ++round) {
    std::array<std::uint64_t, 5> standings{};
    for (auto& standing : standings) standing = kValues[random() % kValues.size()];
    const auto tags = eviction_order(left_behind(standings));
    ASSERT_EQ(tags.size(), 5U);
    EXPECT_LT(std::ranges::find(tags, 1), std::ranges::find(tags, 0));
    EXPECT_LT(std::ranges::find(tags, 3), std::ranges::find(tags, 2));
  }
}

TEST(Index, LeavesOutOfARestoreWhatOverlapsOrRepeatsAndAllThatFollow) {
  auto chunks = left_behind({});
  chunks[2].extent.offset = 1;
  chunks[4].key = chunks[0].key;
  const auto index = std::make_shared<Index>(5);
  index->restore(chunks);
  EXPECT_EQ(index->counts().chunks, 2);
  EXPECT_EQ(store(*index, "xyz")->size(), 3);
  EXPECT_EQ(held(*index, "ab"), 2);
}

TEST(Index, LeavesOutOfARestoreWhatLiesOutsideItsRoom) {
  constexpr auto kMost = std::numeric_limits<std::int64_t>::max();
  for (const Extent extent : {Extent{-1, 1}, {5, 1}, {4, 2}, {4, 0}, {kMost, kMost}, {-kMost, 1}}) {
    auto chunks = left_behind({});
    chunks[4].extent = extent;
    const auto index = std::make_shared<Index>(5);
    index->restore(chunks);
    EXPECT_EQ(index->reserve(1).value_or(Extent{}).offset, 4);
    EXPECT_EQ(index->counts().chunks, 4);
  }
}

TEST(Space, JoinsGapsAndKeepsRecordsSideBySide) {
  Space space(100);
  for (const std::int64_t offset : {0, 20, 40, 60, 80})
    EXPECT_EQ(space.take(20).value_or(Extent{-1}).offset, offset);
  for (const std::int64_t offset : {0, 40, 80, 20}) space.give_back({offset, 20});
  EXPECT_FALSE(space.take(61));
  EXPECT_EQ(space.take(30).value_or(Extent{-1}).offset, 0);
  EXPECT_EQ(space.take(20).value_or(Extent{-1}).offset, 30);  // Though the gap at 80 is tighter.
  EXPECT_EQ(space.take(20).value_or(Extent{-1}).offset, 80);
}

TEST(Index, KeepsEveryChunkReachableAndInAPlaceOfItsOwn) {
  const auto index = std::make_shared<Index>(12);
  std::mt19937 random(3);
  std::array<std::shared_ptr<Lease>, 2> leases;
  std::map<std::int64_t, std::string> contents;
  for (int step = 0; step < 3000; ++step) {
    std::string path(1 + (random() % 6), 'a');
    for (char& letter : path) letter = static_cast<char>('a' + (random() % 2));
    if (const auto room = step % 7 == 0 ? index->reserve(2) : std::nullopt)
      index->give_back({*room});
    if (const auto& one = leases[0]; step % 11 == 0 && one && one->size() > 0)
      index->drop(*one, one->size() / 2);
    const auto before = held(*index, path);
    const auto lease = leases[random() % 2] = store(*index, path);
    for (std::int64_t i = 0; i < lease->size(); ++i) {
      if (i >= before) contents[lease->records(i)[0].offset] = path.substr(0, i + 1);
      ASSERT_EQ(contents[lease->records(i)[0].offset], path.substr(0, i + 1));
    }
    if (step % 10 != 0) continue;
    std::set<std::string> reachable;
    for (const auto& [slot, prefix] : contents) {
      if (held(*index, prefix) == std::ssize(prefix)) reachable.insert(prefix);
    }
    ASSERT_EQ(std::ssize(reachable), index->counts().chunks);
  }
  EXPECT_EQ(contents.size(), 12U);
}

}  // namespace
}  // namespace tokenferry::kv
