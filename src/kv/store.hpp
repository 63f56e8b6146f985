#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "kv/chunk_keys.hpp"
#include "kv/depot.hpp"
#include "kv/lane.hpp"
#include "kv/mover.hpp"
#include "kv/throttle.hpp"
#include "tokenferry/kv_store.hpp"

namespace tokenferry::kv {

/// The parts of a store that depend on the device.
struct Hardware {
  std::function<std::shared_ptr<device::Backend>(Device)> open_backend;
  std::function<std::unique_ptr<Mover>(const MoverOptions&)> make_mover;
  std::int64_t pin_bytes = Pool::kPinBytes;
  std::string device_name{};  ///< For a device that `Device` cannot name.
};

/// Checks requests and turns them into jobs. `KVStore` documents the methods.
///
/// Jobs use the layout, index and pool without the lock: whatever replaces one of those holds the
/// lock, so that no job can be added, and drains the lanes first.
class Store {
 public:
  Store(const Pages& pages, KVStoreOptions options, const Hardware& hardware);

  Transfer save(std::span<const std::int32_t> tokens, std::span<const std::int32_t> page_ids,
                const KeyScope& scope, Stream stream);
  Hit lookup(std::span<const std::int32_t> tokens, const KeyScope& scope);
  Transfer load(const Hit& hit, std::span<const std::int32_t> page_ids, const LoadOptions& options);
  bool flush();
  void rebind(const Pages& pages);
  void reset();
  KVStoreStats stats();
  void close();

 private:
  std::unique_lock<std::mutex> enter(const char* operation);
  /// The ids of the pages from token `start` to `stop`, checked.
  [[nodiscard]] std::vector<std::int32_t> select_pages(const char* operation,
                                                       std::span<const std::int32_t> page_ids,
                                                       std::int64_t start, std::int64_t stop) const;
  /// Refuses a tenant without keys, and any while work cannot be audited.
  [[nodiscard]] record::TenantKeys admit(const char* operation, const std::string& tenant) const;
  Transfer submit(const char* operation, const std::string& tenant, Lane& lane, Stream stream,
                  Job::Body body);
  Depot depot(Job& job, Mover& mover, const record::TenantKeys& keys);
  void make_index();
  std::exception_ptr drain(const char* operation);

  KVStoreOptions options_;
  Layout layout_;
  record::KeyRing ring_;
  ChunkKeys keys_;
  std::shared_ptr<device::Backend> backend_;
  std::string device_name_;
  std::mutex mutex_;
  std::unique_ptr<Pool> pool_;  // Null once closed.
  std::shared_ptr<Index> index_;
  std::map<std::string, Index::Share*> shares_;
  Tiers tiers_;  // After the pool, which its writes read.
  std::unique_ptr<Mover> saver_;
  std::unique_ptr<Mover> loader_;
  std::unique_ptr<Mover> fetcher_;  // Null without lower tiers.
  std::atomic<std::int64_t> saved_chunks_ = 0;
  std::atomic<std::int64_t> lookup_tokens_ = 0;
  std::atomic<std::int64_t> hit_tokens_ = 0;
  Lane saves_;  // Last, so that jobs end before what they use.
  Lane loads_;
  Lane fetches_;  // Loads that need a lower tier, for which a hit in the pool should not wait.
  std::map<std::string, Throttle> throttles_;  // After the lanes, which they feed.
};

}  // namespace tokenferry::kv
