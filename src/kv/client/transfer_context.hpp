#pragma once

#include "kv/cache/cache.hpp"
#include "kv/client/layout.hpp"
#include "kv/client/pinned_pool.hpp"
#include "record/seal_contexts.hpp"

namespace tokenferry::kv {

struct SharedMover;

/// The parts of a store that one save or load uses.
struct TransferContext {
  const Layout& layout;
  const PinnedPool& pool;
  Cache& cache;
  LeaseHandle lease;  ///< The cache's read or write.
  std::span<const Key> keys;
  SharedMover& mover;
  std::int64_t slice_chunks;  ///< The most that one batch may have.
  record::SealContexts seal_contexts;
  std::int64_t page_tokens;
};

}  // namespace tokenferry::kv
