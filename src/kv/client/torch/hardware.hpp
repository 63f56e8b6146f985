#pragma once

#include "kv/client/store.hpp"
#include "kv/client/torch/requests.hpp"

namespace tokenferry::kv::torch {

/// For one store whose device `workers` drive. Its pages count as the CPU's, and the `data` of each
/// is whatever names it to a worker.
///
/// A `Stream` of such a store points to a `Handle`. For a save or load that is an event which the
/// caller has recorded; `wait_layer` leaves there the event that the caller's stream must wait for.
Hardware hardware(const Workers& workers, const KVStoreOptions& options);

}  // namespace tokenferry::kv::torch
