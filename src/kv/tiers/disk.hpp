#pragma once

#include <memory>

#include "kv/tiers/tier.hpp"
#include "record/key_ring.hpp"

namespace tokenferry::kv {

/// The tier in `options.disk`. It has an index of its own, so it evicts as the pool does.
std::unique_ptr<Tier> open_disk(const KVStoreOptions& options, const record::KeyRing& ring,
                                const Parcels& parcels, Tally& tally);

}  // namespace tokenferry::kv
