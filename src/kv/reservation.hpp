#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "kv/index.hpp"

namespace tokenferry::kv {

/// Where room comes from.
struct Room {
  Index& index;
  Index::Share* share = nullptr;
};

/// Room for the records of consecutive chunks. What is not committed goes back with it.
class Reservation {
 public:
  Reservation(Room room, std::int64_t chunks)
      : index_(room.index), share_(room.share), records_(chunks) {}
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() { keep(0); }

  /// Their number shrinks when `place` runs out of room.
  [[nodiscard]] const std::vector<Records>& records() const { return records_; }
  [[nodiscard]] std::int64_t chunks() const { return std::ssize(records_); }

  /// Finds room for one layer of the chunks from `first` on; layers come in order. Where there is
  /// none, it gives up the last chunks and reuses their room. Another thread may take that room, so
  /// `settle` comes first, and must wait for whatever is still being written there.
  void place(std::size_t layer, std::int64_t first, std::span<const std::uint32_t> sizes,
             const std::function<void()>& settle = {}) {
    for (auto chunk = first; chunk < first + std::ssize(sizes) && chunk < chunks();) {
      if (const auto room = index_.reserve(sizes[chunk - first], share_)) {
        records_[chunk].resize(layer + 1);
        records_[chunk++][layer] = *room;
      } else {
        if (settle) settle();
        keep(chunks() - 1);
      }
    }
  }

  /// Gives up all but the first `count` chunks.
  void keep(std::int64_t count) {
    for (; chunks() > count; records_.pop_back()) index_.give_back(records_.back(), share_);
  }

  /// Adds the chunks to the index, behind `prefix`.
  void commit(Lease& prefix, std::span<const Key> keys) {
    index_.insert(prefix, keys, std::exchange(records_, {}), {}, share_);
  }

 private:
  Index& index_;
  Index::Share* share_;
  std::vector<Records> records_;
};

}  // namespace tokenferry::kv
