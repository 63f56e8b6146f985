#pragma once

#include <condition_variable>

#include "kv/cache/reservation.hpp"
#include "kv/cache/tiers/tiers.hpp"
#include "record/format.hpp"

// Reading from the lower tiers into the pool. The tiers' threads share the state of these classes,
// so that a cancel need not wait for a read.
namespace tokenferry::kv {

/// Counts the reads that each stage still waits for.
class Arrivals {
 public:
  explicit Arrivals(std::size_t stages) : left_(stages) {}

  void add(std::size_t stage, int reads) {
    const std::scoped_lock lock(mutex_);
    left_[stage] += reads;
    if (left_[stage] == 0) changed_.notify_all();
  }

  bool complete(std::size_t stage, Seconds patience) {
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, Deadline(patience).end(), [&] { return left_[stage] == 0; });
  }

  std::atomic<bool> stopped = false;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<int> left_;
};

/// The tables of consecutive stored chunks, which give the size of each record.
struct ChunkTables {
  /// Starts to read those of the chunks from `first` to `end`. Dropping the result stops that.
  static std::shared_ptr<ChunkTables> read(const Holdings& holdings,
                                           const std::shared_ptr<const Sequence>& sequence,
                                           std::int64_t first, std::int64_t end);

  // The next four need the tables to have arrived.
  /// A chunk without a table gets room for a header.
  [[nodiscard]] std::uint32_t record_bytes(std::int64_t chunk, std::int64_t layer) const {
    const auto& table = tables[chunk - first];
    return table ? table->lines[layer].bytes : sizeof(record::Header);
  }
  [[nodiscard]] std::int64_t chunk_bytes(std::int64_t chunk) const;
  [[nodiscard]] std::map<std::string, std::int64_t> tier_bytes() const;
  /// After its fetch: whether the tier gave all of a chunk's bytes, be they sound or not.
  [[nodiscard]] bool delivered(std::int64_t chunk) const {
    return bytes_read[chunk - first] == table_bytes + chunk_bytes(chunk);
  }

  Holdings holdings;
  std::shared_ptr<const Sequence> sequence;
  std::int64_t first;
  std::vector<std::optional<stored_chunk::Table>> tables;
  std::vector<std::atomic<std::int64_t>> bytes_read = decltype(bytes_read)(tables.size());
  std::int64_t layers = std::ssize(sequence->format.records);
  std::int64_t table_bytes = stored_chunk::table_bytes(sequence->format);
  Arrivals arrivals{1};
};

/// Reads as many consecutive chunks as it finds room for, ahead of the client and in its order: the
/// first layers of every chunk, then the next. A record that cannot be read gets a header of zeros,
/// so that it fails its check.
class Fetch {
 public:
  Fetch(const std::shared_ptr<ChunkTables>& chunk_tables, const Pool& pool, Room from,
        std::int64_t first, std::int64_t end);
  Fetch(const Fetch&) = delete;
  Fetch& operator=(const Fetch&) = delete;
  ~Fetch() { stop(); }

  void start();
  /// Whether that layer of every chunk is in the pool, within `patience`.
  [[nodiscard]] bool arrived(std::size_t layer, Seconds patience) const;
  /// After this, nothing more is written to the pool.
  void stop();

  Reservation room;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace tokenferry::kv
