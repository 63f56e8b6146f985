#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "tokenferry/collective.hpp"

namespace tokenferry::python {

/// A group's UCX link, for measuring the network. It lasts only as long as the group.
struct UcxLink {
  std::weak_ptr<Collective> link;
};

void bind_ucx(nanobind::module_& module);

}  // namespace tokenferry::python
