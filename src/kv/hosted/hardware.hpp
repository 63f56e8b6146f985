#pragma once

#include "kv/store.hpp"

namespace tokenferry::kv::hosted {

/// For one store with `options.porters`. Its pages count as the CPU's, and the `data` of each is
/// whatever names it to a porter.
///
/// A `Stream` of such a store points to a `Handle`. For a save or load that is an event which the
/// caller has recorded; `wait_layer` leaves there the event that the caller's stream must wait for.
Hardware hardware(const KVStoreOptions& options);

}  // namespace tokenferry::kv::hosted
