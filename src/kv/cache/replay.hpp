#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tokenferry::kv {

/// Prompts, to be looked up and then saved in turn. All chunks have the same size.
class Replay {
 public:
  static constexpr std::int64_t kMostChunks = 8'000'000;

  /// `ids` has the chunks of one prompt after another, and `lengths` their number in each. As in a
  /// store, two chunks are the same only if all before them are the same too.
  Replay(std::span<const std::int32_t> ids, std::span<const std::int32_t> lengths);

  [[nodiscard]] std::int64_t chunks() const { return std::ssize(chunks_); }
  [[nodiscard]] std::int64_t distinct_chunks() const { return distinct_; }

  /// The chunks that lookups find in an `Index` with room for `capacity` of them.
  [[nodiscard]] std::int64_t hits(std::int64_t capacity) const;
  /// The same where the least recently used goes first, and a sequence shrinks from its end.
  [[nodiscard]] std::int64_t lru_hits(std::int64_t capacity) const;

 private:
  [[nodiscard]] std::span<const std::int32_t> prompt(std::size_t index) const;

  std::vector<std::int32_t> chunks_;  // Numbered from 0.
  std::vector<std::size_t> starts_{0};
  std::int32_t distinct_ = 0;
};

}  // namespace tokenferry::kv
