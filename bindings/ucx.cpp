#include "ucx.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/check.hpp"
#include "fabric/network/ucx/bootstrap.hpp"
#include "fabric/network/ucx/devices.hpp"
#include "torch.hpp"

namespace tokenferry::python {
namespace {

namespace ucx = fabric::ucx;

using RankTensors = std::vector<std::pair<int, nb::handle>>;

std::vector<Collective::Part> link_parts(const RankTensors& tensors) {
  std::vector<Collective::Part> parts;
  for (const auto& [rank, tensor] : tensors) {
    const TensorView view = view_of("ExpertGroup", "a part", tensor);
    parts.push_back({rank, std::span(static_cast<std::byte*>(view.data), view.elements())});
  }
  return parts;
}

void swap_on_link(const UcxLink& self, const RankTensors& sends, const RankTensors& receives) {
  const auto link = self.link.lock();
  if (!link) refuse("ExpertGroup", "the group is closed");
  const auto out = link_parts(sends);
  const auto in = link_parts(receives);
  const nb::gil_scoped_release released;
  try {
    link->start_all_to_all(out, in, {});
    link->finish_all_to_all();
  } catch (...) {
    link->disconnect();  // Before the tensors are freed.
    throw;
  }
}

}  // namespace

void bind_ucx(nb::module_& module) {
  nb::enum_<ucx::Use>(module, "UcxUse")
      .value("never", ucx::Use::never)
      .value("if_present", ucx::Use::if_present);
  nb::class_<UcxLink>(module, "UcxLink")
      .def("swap", swap_on_link, "A whole all-to-all of contiguous uint8 tensors on the CPU.",
           nb::sig("def swap(self, sends: list[tuple[int, torch.Tensor]], "
                   "receives: list[tuple[int, torch.Tensor]], /) -> None"));
  module.def(
      "load_ucx",
      [](const std::string& preferred) {
        const ucx::Library& ucp = ucx::load(preferred);
        return std::pair(ucp.version, ucp.path);
      },
      "The version and the path.");
  module.def(
      "ucx_devices",
      [](const std::string& preferred) {
        const ucx::Devices devices = ucx::find_devices(ucx::load(preferred));
        return std::pair(devices.names, devices.rdma);
      },
      "Their names, and whether any has RDMA.");
}

}  // namespace tokenferry::python
