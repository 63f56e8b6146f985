#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kv/job.hpp"
#include "kv/tiers/tiers.hpp"

// What the jobs of a store do.
namespace tokenferry::kv {

/// One for each of the pool's spare parts.
using SpareLocks = std::array<FairLock, Pool::kSaveSpare + 1>;

/// The parts of a store that one transfer uses.
struct Depot {
  const Layout& layout;
  const Pool& pool;
  Index& index;
  Index::Share* share;  ///< The tenant's, if it has one.
  Tiers& tiers;
  SpareLocks& spares;
  SharedMover& mover;
  std::int64_t slice_chunks;  ///< The most that one pass may move.
  record::Tickets tickets;
  std::int64_t page_tokens;

  Shipment::Setting setting() { return {layout, pool, tickets, page_tokens}; }
};

/// What a lookup found. Each level holds a prefix, and a chunk comes from the highest that has it.
struct Found {
  std::vector<Key> keys;
  std::shared_ptr<const Lease> pooled;
  Holdings below;
};

/// Saves what the pool lacks, and has the lower tiers write what they lack. Returns the number of
/// chunks that the pool gained.
std::int64_t run_save(Depot depot, Job& job, const std::shared_ptr<const std::vector<Key>>& keys,
                      const PageList& pages);

/// Loads the chunks from `first` on that `pages` reaches. If any fails its check, it drops them
/// where they came from and throws IntegrityError.
void run_load(Depot depot, Job& job, const Found& found, std::int64_t first, const PageList& pages);

}  // namespace tokenferry::kv
