#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <openssl/crypto.h>

#include "areas.hpp"
#include "core/environment.hpp"
#include "device/backend.hpp"
#include "device/cpu/vectors.hpp"
#include "device/host_memory.hpp"
#include "fabric/local/process_watch.hpp"

namespace tokenferry::python {

void bind_system(nb::module_& module) {
  using device::CudaInfo;
  using device::GpuInfo;
  nb::class_<GpuInfo>(module, "GpuInfo")
      .def_ro("name", &GpuInfo::name)
      .def_ro("pci_address", &GpuInfo::pci_address)
      .def_ro("major", &GpuInfo::major)
      .def_ro("minor", &GpuInfo::minor)
      .def_ro("numa_node", &GpuInfo::numa_node)
      .def_ro("memory_bytes", &GpuInfo::memory_bytes)
      .def_ro("peers", &GpuInfo::peers);
  nb::class_<CudaInfo>(module, "CudaInfo")
      .def_ro("runtime_version", &CudaInfo::runtime_version)
      .def_ro("driver_version", &CudaInfo::driver_version)
      .def_ro("problem", &CudaInfo::problem)
      .def_ro("gpus", &CudaInfo::gpus);

  module.def("version", [] { return TF_VERSION; });
  module.def("openssl_version", [] { return OpenSSL_version(OPENSSL_VERSION); });
  module.def("cuda_info", device::cuda_info);
  module.def("vector_set", [] { return device::supported_vectors().front().name; });
  module.def("threads", environment::threads, nb::arg("ranks_on_host") = 1);
  module.def("process_space", fabric::process_space);
  module.def("available_host_bytes", [] { return device::available_host_bytes(); });
}

}  // namespace tokenferry::python
