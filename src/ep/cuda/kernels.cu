#include "device/cuda/launcher.cuh"
#include "ep/cuda/grid_kernels.hpp"

namespace tokenferry::ep {

std::unique_ptr<Kernels> cuda_kernels(int index) {
  GridKernels<device::CudaLauncher>::load(device::CudaLoader(index));
  return std::make_unique<GridKernels<device::CudaLauncher>>(device::CudaLauncher(index));
}

}  // namespace tokenferry::ep
