#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "tokenferry/collective.hpp"

namespace tokenferry::python {

/// The collective of a `tokenferry.experts._ranks.Ranks`. Making it needs the GIL; any thread may
/// call or drop it, with or without. It throws only tokenferry's C++ errors.
std::shared_ptr<Collective> collective_of(nanobind::handle ranks);

}  // namespace tokenferry::python
