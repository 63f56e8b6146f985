#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "kv/reservation.hpp"
#include "kv/tiers/tiers.hpp"
#include "observe/events.hpp"

// Reading from the lower tiers into the pool. Chunks are numbered from the start of their sequence.
// The tiers' threads share the state of these classes, so that a cancel need not wait for a read.
namespace tokenferry::kv {

/// The tables of consecutive parcels, which give the size of each record.
class Manifest {
 public:
  /// Starts to read those of the chunks from `first` to `end`.
  Manifest(const Holdings& holdings, std::span<const Key> keys, std::int64_t first,
           std::int64_t end);
  Manifest(const Manifest&) = delete;
  Manifest& operator=(const Manifest&) = delete;
  ~Manifest();

  /// Whether all have been read or have failed, within `patience`.
  [[nodiscard]] bool read(Seconds patience) const;
  /// After its fetch: whether the tier gave all of a chunk's bytes, be they sound or not.
  [[nodiscard]] bool delivered(std::int64_t chunk) const;
  /// Once the tables are read: adds the size of their records to `account`, by tier.
  void add_to(observe::Transfer& account) const;

 private:
  friend class Fetch;
  struct State;
  std::shared_ptr<State> state_;
};

/// Reads as many consecutive chunks as it finds room for, ahead of a mover and in its order: the
/// first layers of every chunk, then the next. A record that cannot be read gets a header of zeros,
/// so that it fails its check.
class Fetch {
 public:
  Fetch(const Manifest& manifest, const Pool& pool, Room from, std::int64_t first,
        std::int64_t end);
  Fetch(const Fetch&) = delete;
  Fetch& operator=(const Fetch&) = delete;
  ~Fetch() { stop(); }

  [[nodiscard]] std::int64_t first() const { return first_; }
  [[nodiscard]] std::int64_t end() const { return first_ + room_.chunks(); }
  Reservation& room() { return room_; }

  void start();
  /// Whether that layer of every chunk is in the pool, within `patience`.
  [[nodiscard]] bool arrived(std::size_t layer, Seconds patience) const;
  /// After this, nothing more is written to the pool.
  void stop();

 private:
  struct State;
  std::int64_t first_;
  Reservation room_;
  std::shared_ptr<State> state_;
};

}  // namespace tokenferry::kv
