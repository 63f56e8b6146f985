#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/deadline.hpp"
#include "kv/tiers/parcel.hpp"

namespace tokenferry::kv {

/// Counts what a tier does, and logs what goes wrong in it.
class Tally {
 public:
  Tally(std::string name, KVStoreOptions::Log log);

  /// Counts an error, and logs it unless another was logged in the last ten seconds.
  void fault(const std::string& cause);
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] TierStats stats() const;
  void reset();

  std::atomic<std::int64_t> written = 0;
  std::atomic<std::int64_t> unwritten = 0;
  std::atomic<std::int64_t> loaded = 0;

 private:
  std::string name_;
  KVStoreOptions::Log log_;
  mutable std::mutex mutex_;
  std::int64_t errors_ = 0;
  Deadline quiet_{Seconds(0)};
};

/// Bytes of one chunk's parcel.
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

/// A level below the pool, which holds parcels. A fault in it is tallied, and costs only misses.
class Tier {
 public:
  Tier(const Parcels& parcels, Tally& tally) : parcels_(parcels), tally_(tally) {}
  virtual ~Tier() = default;

  /// The caller has the chunks before `from`, so they need not be looked for.
  virtual std::shared_ptr<const Holding> find(std::span<const Key> keys, std::int64_t from) = 0;

  // One thread at a time calls the next four. They throw Error if the tier fails.
  /// Writes what it lacks of `source`. `held` counts the first chunks of `keys` that the tier has;
  /// it is empty at the first call for them, and is kept up to date.
  virtual void write(std::span<const Key> keys, const Pooled& source,
                     std::optional<std::int64_t>& held) = 0;
  /// Makes what was written durable.
  virtual void sync() {}
  /// Nothing written so far will be found again.
  virtual void clear() = 0;
  virtual void close() = 0;

  [[nodiscard]] virtual TierStats stats() const { return tally_.stats(); }

 protected:
  const Parcels& parcels_;
  Tally& tally_;
};

}  // namespace tokenferry::kv
