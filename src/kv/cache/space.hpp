#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "kv/cache/chunk.hpp"

namespace tokenferry::kv {

/// The free ranges of the pool. A record goes right behind the last one where it can, so that one
/// layer of consecutive chunks is one long copy; otherwise into the tightest gap.
class Space {
 public:
  explicit Space(std::int64_t bytes) { add({0, bytes}); }

  std::optional<Extent> take(std::int64_t bytes);
  /// The gap that ends at `end`, or an extent of no bytes.
  Extent take_before(std::int64_t end);
  void give_back(Extent extent);
  /// The first free bytes from `offset` on, as far as they are consecutive.
  [[nodiscard]] std::optional<Extent> gap_from(std::int64_t offset) const;

 private:
  using Gaps = std::map<std::int64_t, std::int64_t>;

  void add(Extent gap);
  Extent remove(Gaps::iterator gap);

  Gaps by_offset_;
  std::set<std::pair<std::int64_t, std::int64_t>> by_size_;
  std::int64_t last_end_ = 0;
};

}  // namespace tokenferry::kv
