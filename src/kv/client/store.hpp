#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "core/interrupt.hpp"
#include "kv/client/chunk_keys.hpp"
#include "kv/client/late_writes.hpp"
#include "kv/client/scheduler.hpp"
#include "kv/client/store_keys.hpp"
#include "tokenferry/kv_store.hpp"

namespace tokenferry::kv {

class RemoteQueue;
class SharedCache;

/// What a `Hit` holds.
struct Found {
  std::shared_ptr<const Prompt> prompt;
  Cache::Prefix prefix;
};

/// The parts of a store that depend on the device.
struct Hardware {
  std::function<std::shared_ptr<device::Backend>(Device)> open_backend = device::open_backend;
  /// Empty for a store that only asks a cache server, and maps no pool.
  std::function<std::unique_ptr<Mover>(const MoverOptions&)> make_mover = native_mover;
  std::int64_t pin_bytes = PinnedPool::kPinBytes;
  std::string device_name{};  ///< For a device that `Device` cannot name.
  /// A slice has four chunks, or this much if that is more, so that it repays the start of a pass.
  std::int64_t slice_bytes = std::int64_t{2} << 20;
};

/// The cache's client. It checks calls, turns tokens into keys, and has jobs move the pages.
/// `KVStore` documents the methods.
///
/// Jobs use the layout and the cache without the lock: whatever changes one of those holds the
/// lock, so that no job can be added, and waits for the jobs first. A signal handler may call the
/// store during any wait.
class Store {
 public:
  /// With `remote`, the cache has a remote tier, which the threads behind that queue serve.
  Store(const Pages& pages, KVStoreOptions options, const Hardware& hardware,
        const std::shared_ptr<RemoteQueue>& remote = nullptr);

  Transfer save(std::span<const std::int32_t> tokens, std::span<const std::int32_t> page_ids,
                const KeyScope& scope, Stream stream) {
    return save_groups(tokens, GroupPageIds{page_ids}, scope, stream);
  }
  Transfer save_groups(std::span<const std::int32_t> tokens, const GroupPageIds& page_ids,
                       const KeyScope& scope, Stream stream);
  Hit lookup(std::span<const std::int32_t> tokens, const KeyScope& scope);
  Transfer load(const Hit& hit, std::span<const std::int32_t> page_ids,
                const LoadOptions& options) {
    return load_groups(hit, GroupPageIds{page_ids}, options);
  }
  Transfer load_groups(const Hit& hit, const GroupPageIds& page_ids, const LoadOptions& options);
  std::int64_t pin(std::span<const std::int32_t> tokens, Seconds time, const KeyScope& scope);
  Erasures drop(const std::string& tenant, bool unattributed);
  bool flush();
  /// `in_place` is for a caller whose framework may free the pages under a queued transfer.
  void rebind(const Pages& pages, PageCheck in_place = {});
  void reset();
  /// The part of `reset` that reads the key file again.
  void reload_keys() { secrets_.reload("reset"); }
  KVStoreStats stats();
  void close();

  SharedCache& shared_cache() {
    if (shared_ == nullptr) refuse("KVStore", "the store must have a cache server");
    return *shared_;
  }

  /// The longest restore of a hit that needs no lower tier.
  static std::int64_t pooled_tokens(const Hit& hit) {
    if (!hit.found_) return 0;
    const Cache::Prefix& prefix = hit.found_->prefix;
    if (!hit.stops_) return prefix.pooled * hit.chunk_tokens_;
    return prefix.pooled_stops.empty() ? 0 : prefix.pooled_stops.back() * hit.chunk_tokens_;
  }
  /// What a load has read from each lower tier, once it has ended.
  static std::map<std::string, std::int64_t> tier_bytes(const Transfer& load) {
    if (!load.done()) return {};
    const observe::Transfer& account = load.job_->account();
    return {{"disk", account.disk_bytes}, {"remote", account.remote_bytes}};
  }

  /// As in `Scheduler`. Neither waits.
  void hurry() { scheduler_.hurry(); }
  void abort(const std::string& cause, bool with_saves) { scheduler_.abort(cause, with_saves); }

 private:
  std::unique_lock<InterruptibleMutex> enter(const char* operation);
  void require_open(const char* operation) const;
  /// Refuses a tenant without keys, and any while work cannot be audited.
  [[nodiscard]] record::TenantKeys admit(const char* operation, const std::string& tenant) const;
  Transfer submit(Scheduler::Kind kind, const std::string& tenant, std::int64_t chunks,
                  Stream stream, Job::Body body);
  TransferContext context(const Job& job, SharedMover& main_mover, const record::TenantKeys& keys,
                          const Prompt& prompt, std::span<const LeaseHandle> leases);
  void open_cache(const Hardware& hardware, const std::shared_ptr<RemoteQueue>& remote);
  void make_movers(const Hardware& hardware, bool tiered);
  [[nodiscard]] std::shared_ptr<Prompt> prompt_of(const char* operation,
                                                  const record::TenantKeys& keys,
                                                  std::span<const std::int32_t> tokens,
                                                  const KeyScope& scope) const;
  /// Waits until no job is left, and `with_tiers` no write to a lower tier.
  void settle(const char* operation, bool with_tiers);

  KVStoreOptions options_;
  Layout layout_;  // Of single pages of all layers.
  Groups groups_;
  PageCheck pages_in_place_;
  std::vector<Series> series_;
  StoreKeys secrets_;
  ChunkKeys keys_;
  std::shared_ptr<device::Backend> backend_;
  std::string device_name_;
  std::int64_t slice_chunks_;
  InterruptibleMutex mutex_;
  bool closed_ = false;
  std::unique_ptr<Cache> cache_;
  LateWrites late_writes_;            // Ends after the movers and the pins, and before the cache.
  SharedCache* shared_ = nullptr;     // The same, if it is a server's.
  std::unique_ptr<PinnedPool> pool_;  // Of its own cache, until it is closed.
  SharedMover saver_;
  SharedMover loader_;
  SharedMover tier_loader_;   // Empty without lower tiers.
  SharedMover short_loader_;  // For sliced loads; empty without `short_loads_pass`.
  std::atomic<std::int64_t> saved_chunks_ = 0;
  std::atomic<std::int64_t> lookup_tokens_ = 0;
  std::atomic<std::int64_t> hit_tokens_ = 0;
  Scheduler scheduler_;  // Last, so that jobs end before what they use.
};

}  // namespace tokenferry::kv
