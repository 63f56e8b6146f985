#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tokenferry/errors.hpp"
#include "tokenferry/tensor.hpp"

namespace tokenferry {

namespace kv {
struct Found;
class Job;
class Store;
}  // namespace kv

/// One entry a layer, each of one or more tensors with pages along dimension 0 and any strides.
using Pages = std::vector<std::vector<TensorView>>;

/// Layers that share one list of page ids, and one rule for what a restore at token N needs. By
/// default that is every page before N.
struct LayerGroup {
  std::vector<std::int64_t> layers;           ///< Indices into the pages.
  std::optional<std::int64_t> page_tokens{};  ///< By default the store's.
  std::optional<std::int64_t> window{};       ///< It needs only so many tokens before N.
  /// It needs only the state at N. Page i holds the state after (i + 1) * `page_tokens` tokens.
  bool state = false;
};

/// A list of page ids for each group. In a window or state group, -1 is a page that is left out.
using GroupPageIds = std::vector<std::span<const std::int32_t>>;

/// What one tenant may take of a store.
struct Quota {
  std::optional<std::int64_t> pool{};  ///< Bytes, beyond which its own oldest chunks make room.
  std::optional<std::int64_t> rate{};  ///< Bytes of KV a second, in saves and loads together.
  /// Bytes of the pool. While it holds no more, no other tenant's save evicts its chunks.
  std::optional<std::int64_t> reserved{};
};

struct KVStoreOptions {
  using Log = std::function<void(const std::string& line)>;

  std::string model;  ///< Names the weights, such as "name@revision".
  std::int64_t shard_index = 0;
  std::int64_t shard_count = 1;
  std::int64_t page_tokens = 16;
  std::int64_t chunk_tokens = 256;                ///< A multiple of `page_tokens`.
  std::int64_t capacity = std::int64_t{4} << 30;  ///< Bytes of the host pool.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
  bool pack = true;  ///< Packs BF16 without loss.
  bool seal = true;  ///< Encrypts and authenticates each record.
  /// From `generate_key_file`. Without one the keys are random, and die with the store.
  std::optional<std::string> key_file{};
  /// A folder that keeps all that is saved, across restarts. A sealed one needs `key_file`.
  std::optional<std::string> disk{};
  /// Bytes of that folder. By default half of the free space.
  std::optional<std::int64_t> disk_capacity{};
  std::map<std::string, Quota> quotas{};  ///< By tenant. Others have no limit.
  /// Hears of faults in the lower tiers, from any thread, and must not call the store. By default
  /// they go to the standard error stream.
  Log log{};
  /// A short load runs beside much longer ones that were started before it, and not behind them.
  bool short_loads_pass = false;
  std::vector<LayerGroup> groups{};  ///< Each layer is in one. By default one has them all.
  /// The socket of `tokenferry cache serve`, whose pool and tiers the store then uses in place of
  /// its own. While no server answers, lookups miss and saves are skipped.
  std::optional<std::string> cache{};
};

/// What, beside the tokens, decides the KV.
struct KeyScope {
  std::string tenant = "default";
  /// Bytes that count from a token position on: an adapter at 0, an image where it starts.
  std::map<std::int64_t, std::string> extra{};
};

struct LoadOptions {
  std::int64_t start = 0;              ///< A token position on a page bound.
  std::optional<std::int64_t> stop{};  ///< Likewise; by default the end of the hit.
  Stream stream{};                     ///< The load starts after the work queued here so far.
  /// With layer groups, optionally: where it starts in each, from `start` to the stop.
  std::vector<std::int64_t> group_starts{};
};

struct TierStats {
  std::int64_t chunks = 0;  ///< This and the next two are known only of the disk.
  std::int64_t stored_bytes = 0;
  std::int64_t evicted_chunks = 0;  ///< This and the rest count since creation or `reset`.
  std::int64_t written_chunks = 0;
  std::int64_t unwritten_chunks = 0;  ///< For a fault, or for lack of room.
  std::int64_t loaded_chunks = 0;
  std::int64_t errors = 0;
  std::int64_t capacity_bytes = 0;  ///< The room for chunks. It is known only of the disk.
};

/// What `drop` has erased in the pool or in a tier.
struct Erased {
  std::int64_t chunks = 0;
  std::int64_t bytes = 0;
};

struct KVStoreStats {
  std::int64_t pool_bytes = 0;     ///< The size of the host pool.
  std::int64_t raw_bytes = 0;      ///< The KV in it.
  std::int64_t stored_bytes = 0;   ///< What that KV takes there.
  std::int64_t staging_bytes = 0;  ///< The device memory that transfers pass through.
  std::int64_t chunks = 0;
  std::int64_t leased_chunks = 0;
  std::int64_t saved_chunks = 0;    ///< This and the rest count since creation or `reset`.
  std::int64_t skipped_chunks = 0;  ///< Not saved, for lack of room that could be freed.
  std::int64_t evicted_chunks = 0;
  std::int64_t lookup_tokens = 0;
  std::int64_t hit_tokens = 0;
  bool pinned = false;  ///< Whether the pool is locked in memory.
  std::optional<TierStats> disk{};
  std::optional<TierStats> remote{};
  /// With `cache`: whether its server answers. The figures of the pool and tiers are the server's.
  std::optional<bool> connected{};
};

/// A cached prefix. It cannot be evicted until every copy of the hit is released or destroyed.
class Hit {
 public:
  [[nodiscard]] std::int64_t tokens() const { return tokens_; }
  /// Where every group can serve a restore, ascending. The last is `tokens`.
  [[nodiscard]] std::vector<std::int64_t> stops() const;
  /// How far the groups without a window or state match. Beyond `tokens`, this is a prefix that two
  /// prompts share, and so a good place to save the other groups.
  [[nodiscard]] std::int64_t shared_tokens() const { return shared_tokens_; }
  void release() { found_.reset(); }

 private:
  friend class kv::Store;
  std::shared_ptr<const kv::Found> found_;
  std::int64_t tokens_ = 0;
  std::int64_t shared_tokens_ = 0;
  std::int64_t chunk_tokens_ = 1;
  std::shared_ptr<const std::vector<std::int64_t>> stops_;  // In chunks. Null if all are stops.
};

/// A save or load in progress. Destroying it does not stop it.
class Transfer {
 public:
  /// `stream` waits for one layer; the host, only until that layer is queued.
  void wait_layer(std::int64_t layer, Stream stream = {}) const;
  /// After this, `cancel` or a true `done`, the device has left the pages. Throws IntegrityError
  /// if a record failed its check: use nothing that was computed from a load before this returns.
  void wait() const;
  [[nodiscard]] bool done() const;
  /// Stops early. A save stores nothing, or whole chunks; a load leaves its pages partly written.
  void cancel() const;

 private:
  friend class kv::Store;
  explicit Transfer(std::shared_ptr<kv::Job> job);
  std::shared_ptr<kv::Job> job_;
};

/// Keeps KV cache in host memory and on disk, by token prefix. Any thread may call any method.
/// `save`, `load` and `wait_layer` refuse a stream that is being captured into a graph.
class KVStore {
 public:
  /// The pages must stay alive until `close` or `rebind`.
  KVStore(const Pages& pages, const KVStoreOptions& options);
  KVStore(KVStore&&) noexcept;
  KVStore& operator=(KVStore&&) noexcept;
  ~KVStore();

  /// Saves the whole chunks of `tokens` that the store lacks, after the work queued on `stream`.
  /// `page_ids[i]` holds the i-th page of `tokens`.
  Transfer save(std::span<const std::int32_t> tokens, std::span<const std::int32_t> page_ids,
                const KeyScope& scope = {}, Stream stream = {});
  /// The same with layer groups. Of windows and states it saves what a later hit can use.
  Transfer save_groups(std::span<const std::int32_t> tokens, const GroupPageIds& page_ids,
                       const KeyScope& scope = {}, Stream stream = {});

  /// The longest cached prefix, in whole chunks. A miss is a hit of no tokens.
  Hit lookup(std::span<const std::int32_t> tokens, const KeyScope& scope = {});

  /// Keeps the prefix that the pool holds from eviction for a time, of at most an hour. Returns the
  /// tokens pinned, which are fewer once pins have taken their half of the pool.
  std::int64_t pin(std::span<const std::int32_t> tokens, std::chrono::duration<double> time,
                   const KeyScope& scope = {});

  /// Restores layer by layer. `page_ids` is as in `save`; only those from start to stop are read.
  Transfer load(const Hit& hit, std::span<const std::int32_t> page_ids,
                const LoadOptions& options = {});
  /// The same with layer groups. With a window or state, the stop must be one of the hit's.
  Transfer load_groups(const Hit& hit, const GroupPageIds& page_ids,
                       const LoadOptions& options = {});

  /// Waits for every save so far, whatever its tenant's rate, and makes it durable in the lower
  /// tiers. False if a tier has lost a chunk, or failed to take one, since the last call.
  bool flush();
  /// Waits for all transfers, then uses other pages of the same layout.
  void rebind(const Pages& pages);
  /// Waits for all transfers, then forgets everything, on disk too. Earlier hits cannot be loaded.
  /// A cache server keeps its chunks for others, and this store no longer shares any.
  /// It reads `key_file` again, so a tenant that has been revoked there is refused from then on.
  void reset();
  /// Waits for all transfers, then erases a tenant in every tier, and says how much in each. Throws
  /// Error if any of its KV may stay. Release 0.1.0 did not store a chunk's tenant: with
  /// `unattributed` all of its chunks go too.
  std::map<std::string, Erased> drop(const std::string& tenant, bool unattributed = false);
  [[nodiscard]] KVStoreStats stats() const;
  /// Waits for all transfers, flushes and frees the pool.
  void close();

 private:
  std::unique_ptr<kv::Store> store_;
};

}  // namespace tokenferry
