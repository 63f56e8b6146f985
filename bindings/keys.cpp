#include "tokenferry/keys.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "areas.hpp"

namespace tokenferry::python {

namespace {

/// Paths need not be UTF-8, so they come as bytes. The call may wait for a file's lock.
template <class... Rest>
auto with_path(void (*call)(const std::string&, const Rest&...)) {
  return [call](const nb::bytes& path, const Rest&... rest) {
    const std::string text = text_of(path);
    const nb::gil_scoped_release released;
    call(text, rest...);
  };
}

/// A file that was written by hand may have names that are not UTF-8.
nb::bytes name_bytes(const std::string& name) { return nb::bytes(name.data(), name.size()); }

}  // namespace

void bind_keys(nb::module_& module) {
  using Summary = KeyFileSummary;
  nb::enum_<KeyRole>(module, "KeyRole")
      .value("administrator", KeyRole::administrator)
      .value("worker", KeyRole::worker)
      .value("auditor", KeyRole::auditor);
  nb::class_<Summary::Tenant>(module, "KeyFileTenant")
      .def_prop_ro("name",
                   [](const Summary::Tenant& self) {
                     return self.name ? std::optional(name_bytes(*self.name)) : std::nullopt;
                   })
      .def_ro("key_ids", &Summary::Tenant::key_ids);
  nb::class_<Summary>(module, "KeyFileSummary")
      .def_ro("role", &Summary::role)
      .def_ro("ring", &Summary::ring)
      .def_ro("generation", &Summary::generation)
      .def_ro("tenants", &Summary::tenants)
      .def_prop_ro("revoked", [](const Summary& self) {
        std::vector<nb::bytes> names;
        names.reserve(self.revoked.size());
        for (const std::string& name : self.revoked) names.push_back(name_bytes(name));
        return names;
      });

  module.def("generate_key_file", with_path(generate_key_file), "path"_a);
  module.def("rotate_keys", with_path(rotate_keys), "administrator"_a, "tenants"_a.none());
  module.def("replace_keys", with_path(replace_keys), "administrator"_a, "tenants"_a.none());
  module.def("revoke_tenants", with_path(revoke_tenants), "administrator"_a, "tenants"_a);
  module.def(
      "issue_key_file",
      [](const nb::bytes& administrator, const nb::bytes& path,
         const std::optional<std::vector<std::string>>& tenants) {
        const std::string from = text_of(administrator);
        const std::string to = text_of(path);
        const nb::gil_scoped_release released;
        tenants ? issue_worker_key_file(from, to, *tenants) : issue_auditor_key_file(from, to);
      },
      "administrator"_a, "path"_a, "tenants"_a.none(), "Without tenants, an auditor's file.");
  module.def(
      "describe_key_file", [](const nb::bytes& path) { return describe_key_file(text_of(path)); },
      "path"_a);
}

}  // namespace tokenferry::python
