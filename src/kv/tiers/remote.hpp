#pragma once

#include <memory>

#include "kv/tiers/remote_queue.hpp"
#include "record/key_ring.hpp"

namespace tokenferry::kv {

/// What the names of a store's values start with.
const char* remote_prefix(bool sealed);

/// The tier behind `options.remote`: one value for each parcel. The server does the evicting.
std::unique_ptr<Tier> open_remote(const KVStoreOptions& options, const record::KeyRing& ring,
                                  const Parcels& parcels, Tally& tally);

}  // namespace tokenferry::kv
