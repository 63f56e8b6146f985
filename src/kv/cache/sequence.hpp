#pragma once

#include <memory>
#include <optional>

#include "kv/cache/chunk.hpp"

namespace tokenferry::kv {

/// What a loose chunk is kept for. Disks keep these numbers.
enum class Worth : std::uint8_t {
  interim = 0,  ///< Its sequence has gone on past it.
  latest = 1,   ///< The last stop of a save needs it.
  shared = 2,   ///< A lookup has used it, or has wanted it.
};

/// What a call shows about the loose chunks from `first` to `end` of one series. Where those are
/// the latest, the chunks before them no longer are.
struct Rating {
  std::shared_ptr<const Prompt> prompt;
  std::size_t series;
  std::int64_t first;
  std::int64_t end;
  Worth worth;
};

/// The chunks that one read or write moves, numbered from 0: the start of a chain, or some loose
/// chunks in any order.
struct Sequence {
  std::vector<Key> keys;
  ChunkFormat format;
  std::string tenant;
  std::size_t series = 0;
  // Only loose chunks have these.
  std::optional<Rating> rating{};
  std::vector<std::int64_t> chunks{};  ///< Their numbers in the prompt.

  std::shared_ptr<const Prompt> prompt{};

  /// As `stored_name`.
  [[nodiscard]] Key name(std::int64_t chunk) const {
    return prompt ? stored_name(*prompt, series, loose() ? chunks[chunk] : chunk) : keys[chunk];
  }
  [[nodiscard]] Pseudonym pseudonym() const { return prompt ? prompt->pseudonym : 0; }
  [[nodiscard]] bool loose() const { return rating.has_value(); }
};

}  // namespace tokenferry::kv
