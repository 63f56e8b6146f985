#pragma once

#include <nanobind/nanobind.h>

#include "kv/hosted/orders.hpp"

// Python's objects in the hands of a store's threads. Each function needs the GIL.
namespace tokenferry::python {

/// A reference that any thread may drop without taking the GIL; a later call frees the object.
kv::hosted::Handle hand_over(nanobind::handle object);

/// None for a null handle.
nanobind::object take_back(const kv::hosted::Handle& handle);

/// Frees the objects whose handles have been dropped.
void free_dropped();

}  // namespace tokenferry::python
