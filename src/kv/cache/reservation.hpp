#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "kv/cache/index.hpp"

namespace tokenferry::kv {

/// Where room comes from.
struct Room {
  Index& index;
  Index::Share* share = nullptr;
};

/// Room for the records of consecutive chunks. What is not committed goes back with it.
class Reservation {
 public:
  Reservation(Room room, std::int64_t first, std::int64_t end)
      : room_(room), first_(first), records_(end - first) {}
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() { shrink(first_); }

  [[nodiscard]] const std::vector<Records>& records() const { return records_; }
  [[nodiscard]] std::int64_t first() const { return first_; }
  [[nodiscard]] std::int64_t end() const { return first_ + std::ssize(records_); }

  /// As `Cache::allocate`.
  std::vector<Extent> allocate(std::int64_t chunk, std::span<const std::uint32_t> sizes) {
    std::vector<Extent> found;
    for (const std::uint32_t bytes : sizes) {
      Records& records = records_.at(chunk++ - first_);
      const auto extent = room_.index.reserve(bytes, room_.share);
      if (!extent) break;
      found.push_back(records.emplace_back(*extent));
    }
    return found;
  }

  /// Gives up the chunks from `new_end` on.
  void shrink(std::int64_t new_end) {
    for (; end() > std::max(first_, new_end); records_.pop_back())
      room_.index.give_back(records_.back(), room_.share);
  }

  /// Adds the chunks to the index, behind `prefix`. Further `keys` count as skipped.
  void commit(Lease& prefix, std::span<const Key> keys, const Sequence& sequence) {
    room_.index.insert(prefix, keys.subspan(first_), std::exchange(records_, {}), {}, room_.share,
                       sequence.format.raw_bytes, sequence.pseudonym());
  }

 private:
  Room room_;
  std::int64_t first_;
  std::vector<Records> records_;
};

}  // namespace tokenferry::kv
