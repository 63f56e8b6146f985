#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>

#include "core/deadline.hpp"
#include "device/host_memory.hpp"
#include "kv/cache/chunk.hpp"
#include "tokenferry/kv_store.hpp"

// The interface between the cache and its clients. The cache owns the pool, the index, eviction and
// the lower tiers. A client maps the pool and moves the bytes itself, so the calls carry only keys,
// offsets, sizes and lease ids.
namespace tokenferry::kv {

/// Names a lookup, a read or a write, and keeps its chunks and its room from eviction.
using LeaseId = std::int64_t;
/// Releases the lease with its last copy, and may outlive the cache.
using LeaseHandle = std::shared_ptr<const LeaseId>;

/// The consecutive chunks that the client of a read or a write must move next.
struct Step {
  enum class Kind : std::uint8_t {
    partial,  ///< Further steps may move the same layers of other chunks.
    last,     ///< No further step touches the client's pages.
    check,    ///< The client did not ask for these. It only opens them, so that they can be kept.
    end,      ///< Nothing is left to do.
  };

  Kind kind = Kind::end;
  std::int64_t first = 0;
  std::int64_t end = 0;
  std::vector<Records> records{};  ///< Of a read.
  bool arriving = false;           ///< Whether a lower tier is still filling those records.
  std::size_t series = 0;
  /// In a loose series the cache chooses the order, so `first`, `end` and the numbers in later
  /// calls only count the chunks as they come. These are their numbers in the prompt.
  std::vector<std::int64_t> chunks{};
  bool spare = false;  ///< Whether a write's chunks only pass through a spare buffer.
};

class Cache {
 public:
  /// The longest prefix of a prompt that all of its chains hold, in chunks.
  struct Prefix {
    LeaseHandle lease;
    std::int64_t pooled = 0;  ///< In the pool.
    std::int64_t held = 0;    ///< In the pool or a lower tier. Without a chain, the last stop.
    /// With loose series: where a restore may stop, ascending, and where it needs only the pool.
    std::vector<std::int64_t> stops{};
    std::vector<std::int64_t> pooled_stops{};
  };
  struct Outcome {
    std::int64_t added = 0;  ///< The chunks that a write has added to the pool.
    std::map<std::string, std::int64_t> tier_bytes{};  ///< What a read has asked of each tier.
    bool unavailable = false;  ///< Whether a read's chunks failed only by not being delivered.
  };
  struct Stats {
    ChunkCounts pool;
    std::map<std::string, TierStats> tiers;
  };
  /// Hears, from a tier's thread, what the tier has taken of a write.
  using OnWritten = std::function<void(const char* tier, std::int64_t chunks, std::int64_t bytes)>;

  static constexpr Seconds kLongestPin{3600};

  virtual ~Cache() = default;

  // Any thread may call the next five.
  /// It may wait for the network.
  virtual Prefix lookup(std::shared_ptr<const Prompt> prompt) = 0;
  /// Opens a read of chunks that a lookup has found. Null if the lookup is another cache's, or from
  /// before `clear` or `drop`. It never waits: the lower tiers start with the first `next`. A
  /// client with several reads takes each to its last step before it starts the next, and finishes
  /// them in order.
  virtual LeaseHandle open_read(LeaseId lookup, std::size_t series, std::int64_t first,
                                std::int64_t end) = 0;
  /// Opens a write, in all series, of the chunks that the pool or a lower tier lacks. Null if its
  /// save was begun before the end of a `drop` of its tenant.
  virtual LeaseHandle open_write(std::shared_ptr<const Prompt> prompt, OnWritten on_written) = 0;
  /// As `Index::pin`, in the pool.
  virtual std::int64_t pin(std::shared_ptr<const Prompt> prompt, Seconds time) = 0;
  /// Erases a tenant in the pool and in each tier. Its reads under way end first, and its writes
  /// end early. Meanwhile its lookups miss.
  virtual Erasures drop(const DropOrder& order) = 0;

  // One thread at a time drives a read or a write with the next five.
  /// Commits the step before, and gives the next, if it is ready within `patience`.
  virtual std::optional<Step> next(LeaseId lease, Seconds patience) = 0;
  /// For a read: whether that layer of the step's chunks is in the pool, within `patience`.
  virtual bool arrived(LeaseId lease, std::size_t layer, Seconds patience) = 0;
  /// For a write: room for the next layer of the chunks from `first` on, as far as there is any.
  virtual std::vector<Extent> allocate(LeaseId lease, std::int64_t first,
                                       std::span<const std::uint32_t> sizes) = 0;
  /// For a write: gives up the step's chunks from `end` on, and frees their room.
  virtual void shrink(LeaseId lease, std::int64_t end) = 0;
  /// The last call, after the last step or in its place. It drops the chunks that have `failed`
  /// their check, given in order, wherever they came from.
  virtual Outcome finish(LeaseId lease, std::span<const std::int64_t> failed) = 0;

  // `operation` starts the message of an error.
  /// Makes the writes so far durable. False if a tier has lost a chunk since the last call.
  virtual bool flush(const char* operation) = 0;
  /// Forgets everything. Like `close`, it needs all reads and writes to have ended.
  virtual void clear(const char* operation) = 0;
  virtual void close(const char* operation) = 0;
  virtual Stats stats() = 0;
};

/// A cache in this process, of a store or of a server.
class OwnCache : public Cache {
 public:
  /// The pool, to which all offsets refer.
  virtual std::shared_ptr<const device::SharedMemory> memory() = 0;
  /// For a server: what the pool and each tier hold under each label.
  virtual std::map<std::string, Usages> inventory() = 0;
  /// How often a tier has lost chunks. With it, each of a server's clients has its own `flush`.
  virtual std::int64_t losses() = 0;
};

class Tier;

struct CacheOptions {
  std::int64_t capacity = 0;
  /// With lower tiers, no chunk may be larger: those that the pool cannot keep pass through spare
  /// buffers of this size.
  std::int64_t spare_bytes = 0;
  int numa_node = -1;
  Seconds timeout{};
  std::map<std::string, std::int64_t> quotas{};  ///< Bytes of the pool, by tenant.
  /// Each opens one lower tier, the fastest first.
  std::vector<std::function<std::unique_ptr<Tier>()>> tiers{};
  std::map<std::string, std::int64_t> reserved{};  ///< As `quotas`.
  /// How long a drop waits for its tenant's transfers. By default `timeout`.
  std::optional<Seconds> drop_patience{};
};

/// Refuses reserved shares that exceed their quotas, or together the pool.
void check_reserved(const char* operation, const CacheOptions& options);
void check_pin_time(Seconds time);

std::unique_ptr<OwnCache> open_cache(const CacheOptions& options);

}  // namespace tokenferry::kv
