#pragma once

#include <nanobind/nanobind.h>

#include "kv/client/torch/requests.hpp"

// Python's objects in the hands of a store's threads. Each function needs the GIL.
namespace tokenferry::python {

/// A reference that any thread may drop without taking the GIL; a later call frees the object.
kv::torch::Handle hand_over(nanobind::handle object);

/// None for a null handle.
nanobind::object take_back(const kv::torch::Handle& handle);

/// Frees the objects whose handles have been dropped.
void free_dropped();

}  // namespace tokenferry::python
