#pragma once

#include <nanobind/nanobind.h>

#include <string>

namespace tokenferry::python {

namespace nb = nanobind;
using nb::literals::operator""_a;

/// For every call that can block, or takes a lock that a blocked call holds.
inline constexpr nb::call_guard<nb::gil_scoped_release> kNoGil{};

inline std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void bind_cache_server(nanobind::module_& module);
void bind_credentials(nanobind::module_& module);
void bind_experts(nanobind::module_& module);
void bind_keys(nanobind::module_& module);
void bind_kv(nanobind::module_& module);
void bind_observe(nanobind::module_& module);
void bind_plan(nanobind::module_& module);
void bind_device_requests(nanobind::module_& module);
void bind_replay(nanobind::module_& module);
void bind_remote(nanobind::module_& module);
void bind_router(nanobind::module_& module);
void bind_system(nanobind::module_& module);

}  // namespace tokenferry::python
