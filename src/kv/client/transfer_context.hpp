#pragma once

#include "kv/cache/cache.hpp"
#include "kv/client/groups.hpp"
#include "kv/client/pinned_pool.hpp"
#include "record/seal_contexts.hpp"

namespace tokenferry::kv {

struct SharedMover;

/// The parts of a store that one save or load uses.
struct TransferContext {
  const Groups& groups;
  const PinnedPool& pool;
  Cache& cache;
  std::span<const Key> keys;  ///< Of the first series.
  SharedMover& mover;
  std::int64_t slice_chunks;  ///< The most that one pass may have.
  record::SealContexts seal_contexts;
};

}  // namespace tokenferry::kv
