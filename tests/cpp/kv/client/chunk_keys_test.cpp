#include "kv/client/chunk_keys.hpp"

#include <gtest/gtest.h>

#include <functional>
#include <set>

namespace tokenferry::kv {
namespace {

struct Request {
  record::Digest secret{};
  KVStoreOptions options{.model = "ab", .shard_count = 2, .page_tokens = 2, .chunk_tokens = 4};
  Pages pages{{TensorView::contiguous(this, kFloat16, {8, 2, 6})}};
  std::vector<std::int32_t> tokens{1, 2, 3, 4, 5, 6, 7, 8, 9};
  KeyScope scope{"c"};

  [[nodiscard]] std::vector<Key> keys() const {
    return ChunkKeys(options, Layout("test", pages, 2, true)).of("test", secret, tokens, scope);
  }
};

using Change = std::function<void(Request&)>;

std::vector<Key> keys_after(const Change& change) {
  Request request;
  change(request);
  return request.keys();
}

TEST(ChunkKeys, EverythingThatDecidesTheKvIsInEveryLaterKey) {
  const std::vector<Change> changes = {
      [](auto&) {},
      [](auto& r) { r.secret[31] = std::byte{1}; },
      [](auto& r) { r.options.model.pop_back(); },
      [](auto& r) {
        r.options.model.pop_back();
        r.scope = {"bc"};
      },
      [](auto& r) { r.options.shard_index = 1; },
      [](auto& r) { r.options.shard_count = 3; },
      [](auto& r) { r.options.page_tokens = 4; },
      [](auto& r) { r.pages[0][0].dtype = kBFloat16; },
      [](auto& r) { std::swap(r.pages[0][0].shape[1], r.pages[0][0].shape[2]); },
      [](auto& r) { r.pages.push_back(r.pages[0]); },
      [](auto& r) { r.pages[0].push_back(r.pages[0][0]); },
      [](auto& r) { r.scope.tenant.clear(); },
      [](auto& r) { r.scope.extra = {{0, "xy"}}; },
      [](auto& r) { r.scope.extra = {{1, "xy"}}; },
      [](auto& r) { r.scope.extra = {{0, "x"}, {1, "y"}}; },
      [](auto& r) { r.tokens[0] = 0; }};
  std::set<Key> seen;
  for (const auto& change : changes) {
    for (const Key& key : keys_after(change)) seen.insert(key);
  }
  EXPECT_EQ(seen.size(), 2 * changes.size());
}

TEST(ChunkKeys, WhatStartsLaterLeavesEarlierKeys) {
  const auto plain = Request().keys();
  for (const Change& change : {Change([](auto& r) { r.scope.extra = {{4, "image"}}; }),
                               Change([](auto& r) { r.tokens[7] = 0; })}) {
    EXPECT_EQ(keys_after(change)[0], plain[0]);
    EXPECT_NE(keys_after(change)[1], plain[1]);
  }
}

TEST(ChunkKeys, StridesPageCountAndThePartialChunkAreNotInIt) {
  EXPECT_EQ(Request().keys(), keys_after([](auto& r) {
              r.pages[0][0].strides = {100, 1, 2};
              r.pages[0][0].shape[0] = 3;
              r.tokens.back() = 0;
              r.scope.extra = {{0, ""}, {8, "image"}};
            }));
}

TEST(Sha256, GivesTheKnownDigestEachTimeItIsUsed) {
  record::Sha256 sha;
  for (int use = 0; use < 2; ++use) {
    sha.add(std::as_bytes(std::span("abc", 3)));
    const auto digest = sha.finish();  // ba7816bf...f20015ad, from FIPS 180.
    EXPECT_EQ(digest[0], std::byte{0xba});
    EXPECT_EQ(digest[1], std::byte{0x78});
    EXPECT_EQ(digest[31], std::byte{0xad});
  }
}

}  // namespace
}  // namespace tokenferry::kv
