#pragma once

#include "kv/client/shared_cache.hpp"
#include "record/key_ring.hpp"

// What a store's options ask of its cache.
namespace tokenferry::kv {

class RemoteQueue;

/// For a cache that the store has to itself.
CacheOptions own_cache_options(const KVStoreOptions& options, std::span<const Series> series,
                               const record::KeyRing& ring,
                               const std::shared_ptr<RemoteQueue>& remote, int numa_node);
/// For a server's. It refuses what is the server's to decide, and leaves `pin` to the caller.
SharedCacheOptions shared_cache_options(const KVStoreOptions& options,
                                        std::span<const Series> series, bool remote);

}  // namespace tokenferry::kv
