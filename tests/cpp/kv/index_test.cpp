#include "kv/index.hpp"

#include <gtest/gtest.h>

#include <map>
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

TEST(Index, EvictsTheLeastRecentlyUsedFromItsEnd) {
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
