#include "device/cuda/launcher.cuh"
#include "fabric/network/cuda/grid_coder.hpp"

namespace tokenferry::fabric {

std::unique_ptr<Coder> cuda_coder(int index) {
  // A kernel that is loaded behind an all-to-all would wait for other ranks, without a deadline.
  GridCoder loader{device::CudaLoader(index)};
  loader.measure({}, {});
  loader.seal({}, {});
  loader.open({}, {});
  return std::make_unique<GridCoder<device::CudaLauncher>>(device::CudaLauncher(index));
}

}  // namespace tokenferry::fabric
