#include "kv/client/cache_options.hpp"

#include <algorithm>

#include "kv/cache/tiers/disk.hpp"
#include "kv/cache/tiers/remote.hpp"

namespace tokenferry::kv {

CacheOptions own_cache_options(const KVStoreOptions& options, std::span<const Series> series,
                               const record::KeyRing& ring,
                               const std::shared_ptr<RemoteQueue>& remote, int numa_node) {
  std::int64_t largest = 0;
  std::int64_t largest_stored = 0;
  for (const Series& one : series) {
    largest = std::max(largest, one.format.largest);
    largest_stored = std::max(largest_stored, stored_chunk::largest(one.format));
  }
  if (options.capacity < largest) {
    refuse("KVStore", "capacity must hold one chunk, which may take ", largest, " bytes, got ",
           options.capacity);
  }
  CacheOptions cache{options.capacity, Pool::spare_bytes_for(options.capacity, largest), numa_node,
                     options.timeout};
  for (const auto& [tenant, quota] : options.quotas) {
    if (quota.pool) cache.quotas[tenant] = *quota.pool;
    if (quota.reserved) cache.reserved[tenant] = *quota.reserved;
  }
  check_reserved("KVStore", cache);
  if (options.disk) {
    DiskOptions disk{*options.disk,
                     {{}, options.seal ? 1U : 0U, options.seal ? ring.generation() : 0},
                     options.disk_capacity,
                     options.shard_count,
                     largest_stored};
    std::copy_n(ring.id().begin(), disk.owner.ring.size(), disk.owner.ring.begin());
    if (options.shard_count > 1)
      disk.path /= concat("shard-", options.shard_index, "-of-", options.shard_count);
    cache.tiers.emplace_back(std::bind_front(open_disk, disk, options.log));
  }
  if (remote) {
    remote->largest_value = largest_stored;
    remote->sealed = options.seal;
    cache.tiers.emplace_back(std::bind_front(open_remote, remote, options.log));
  }
  return cache;
}

SharedCacheOptions shared_cache_options(const KVStoreOptions& options,
                                        std::span<const Series> series, bool remote) {
  const char* operation = "KVStore";
  if (options.disk || remote)
    refuse(operation,
           "a store with cache has no tiers of its own; give disk and remote to the server");
  for (const auto& [tenant, quota] : options.quotas) {
    if (quota.pool || quota.reserved)
      refuse(operation,
             "a store with cache has no pool of its own; give a quota's pool to the server, "
             "and its reserved bytes too");
  }
  if (options.seal && !options.key_file) {
    refuse(operation,
           "a sealed store with cache needs a key_file, since random keys die with the store; "
           "make one with tokenferry keygen");
  }
  require_range(operation, "the layers of all series, with cache,", protocol::layers_of(series), 1,
                protocol::kMostLayers);
  SharedCacheOptions cache{.socket = options.cache.value_or(""),
                           .model = options.model,
                           .timeout = options.timeout,
                           .log = options.log};
  for (const Series& one : series)
    cache.largest_chunk = std::max(cache.largest_chunk, one.format.largest);
  return cache;
}

}  // namespace tokenferry::kv
