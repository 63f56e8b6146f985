#pragma once

#include <atomic>
#include <mutex>
#include <utility>

#include "kv/cache/tiers/stored_chunk.hpp"

namespace tokenferry::kv {

/// Bytes of one stored chunk.
struct Range {
  std::int64_t chunk;
  std::int64_t offset;
  std::int64_t bytes;
};

/// What a tier was found to hold of a sequence. Any thread may call it while the tier is open.
class Holding {
 public:
  /// Gets what was read of `ranges[index]`, which may be any number of bytes.
  using Sink = std::function<void(std::size_t index, ByteView bytes)>;

  virtual ~Holding() = default;

  /// The chunk after the last that is held.
  [[nodiscard]] virtual std::int64_t end() const = 0;
  /// Throws Error if the tier fails.
  virtual void read(std::span<const Range> ranges, const Sink& sink) const = 0;
  /// Removes chunks that are damaged; they come in order.
  virtual void drop(std::span<const std::int64_t> chunks) const = 0;
};

/// Storage below the pool. A new kind implements this class and `Holding`, and is listed in
/// `CacheOptions::tiers`. A fault in a tier is counted and logged, and costs only misses.
class Tier {
 public:
  struct Traits {
    const char* name;
    std::size_t readers;  ///< Threads.
    bool sheds;           ///< Whether it loses writes that would otherwise set the pace of saves.
  };
  /// What a tier without an index needs to look for a chunk.
  struct Sought {
    Key name;
    const ChunkFormat* format;
    std::uint32_t newest_key;
  };
  /// How many of a sequence's first chunks the tier has. Empty until it has looked.
  using Held = std::optional<std::int64_t>;

  Tier(Traits traits, KVStoreOptions::Log log) : traits(traits), log_(std::move(log)) {}
  virtual ~Tier() = default;

  /// The caller has the chunks before `from`, so they need not be looked for.
  virtual std::shared_ptr<const Holding> find(const Sequence& sequence, std::int64_t from) = 0;
  /// For loose chunks: says which of `keys` it holds. The holding numbers those from 0.
  virtual std::shared_ptr<const Holding> pick(std::span<const Key> keys,
                                              std::span<const Sought> sought,
                                              std::vector<bool>& held) = 0;
  /// For a tier that chooses what to evict.
  virtual void rate(const Rating& /*rating*/) {}

  // One thread at a time calls the next five. They throw Error if the tier fails.
  /// Writes what it lacks of `source`, and keeps `held` up to date.
  virtual void write(const PooledChunks& source, Held& held) = 0;
  /// Makes what was written durable.
  virtual void sync() {}
  /// Nothing written so far will be found again.
  virtual void clear() = 0;
  /// Erases a tenant's bytes for good. It counts as it goes, since it may fail partway.
  virtual void drop(const DropOrder& /*order*/, Erasure& /*erasure*/) {
    throw Error("this tier cannot erase a tenant");
  }
  virtual void close() = 0;

  /// Counts an error, and logs it unless another was logged in the last ten seconds.
  void fault(const std::string& cause);
  [[nodiscard]] virtual TierStats stats() const;
  /// As `Index::inventory`, where the tier knows what it holds.
  virtual Usages inventory() { return {}; }
  void reset_counts() { written = unwritten = loaded = errors_ = 0; }

  const Traits traits;
  std::atomic<std::int64_t> written = 0;
  std::atomic<std::int64_t> written_bytes = 0;
  std::atomic<std::int64_t> unwritten = 0;
  std::atomic<std::int64_t> loaded = 0;

 private:
  KVStoreOptions::Log log_;
  std::atomic<std::int64_t> errors_ = 0;
  std::mutex log_mutex_;
  Deadline quiet_{Seconds(0)};
};

}  // namespace tokenferry::kv
