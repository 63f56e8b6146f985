#pragma once

#include "kv/cache/tiers/catalog.hpp"
#include "kv/cache/tiers/tier.hpp"

namespace tokenferry::kv {

struct DiskOptions {
  std::filesystem::path path;
  Catalog::Owner owner;
  std::optional<std::int64_t> capacity;
  std::int64_t shard_count;    ///< The folders that share the drive's free space by default.
  std::int64_t largest_chunk;  ///< A stored chunk of this size must fit.
};

/// A tier in a folder. It has an index of its own, so it evicts as the pool does.
std::unique_ptr<Tier> open_disk(DiskOptions options, const KVStoreOptions::Log& log);

}  // namespace tokenferry::kv
