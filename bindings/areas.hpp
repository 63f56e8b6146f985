#pragma once

#include <nanobind/nanobind.h>

// Every call that can block, or takes a lock that a blocked call holds, releases the GIL.
namespace tokenferry::python {

void bind_experts(nanobind::module_& module);
void bind_kv(nanobind::module_& module);
void bind_plan(nanobind::module_& module);
void bind_system(nanobind::module_& module);

}  // namespace tokenferry::python
