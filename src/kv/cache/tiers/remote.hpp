#pragma once

#include "kv/cache/tiers/remote_queue.hpp"

namespace tokenferry::kv {

/// What the names of a store's values start with.
const char* remote_prefix(bool sealed);

/// A tier on a key-value server, which does the evicting: one value for each stored chunk. Chunks
/// that are sealed with a key whose id is above a prompt's `newest_key` count as missing.
std::unique_ptr<Tier> open_remote(const std::shared_ptr<RemoteQueue>& queue,
                                  const KVStoreOptions::Log& log);

}  // namespace tokenferry::kv
