#include "tokenferry/credentials.hpp"

#include <nanobind/stl/vector.h>

#include <algorithm>

#include "areas.hpp"

namespace tokenferry::python {
namespace {

std::vector<std::string> texts_of(const std::vector<nb::bytes>& all) {
  std::vector<std::string> texts(all.size());
  std::ranges::transform(all, texts.begin(), text_of);
  return texts;
}

}  // namespace

void bind_credentials(nb::module_& module) {
  nb::class_<Credentials>(module, "Credentials")
      .def(
          "__init__",
          [](Credentials* self, const nb::bytes& certificate, const nb::bytes& key,
             const nb::bytes& ca, const std::vector<nb::bytes>& names) {
            new (self)
                Credentials{text_of(certificate), text_of(key), text_of(ca), texts_of(names)};
          },
          "certificate"_a, "key"_a, "ca"_a, "allowed_names"_a);
  module.def(
      "generate_certificates",
      [](const nb::bytes& folder, const std::vector<nb::bytes>& names) {
        generate_certificates(text_of(folder), texts_of(names));
      },
      "folder"_a, "names"_a);
}

}  // namespace tokenferry::python
