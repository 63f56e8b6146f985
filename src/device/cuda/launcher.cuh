#pragma once

#include <limits>

#include "core/check.hpp"
#include "device/cuda/context.hpp"
#include "device/cuda/grid.hpp"
#include "tokenferry/tensor.hpp"

namespace tokenferry::device {

// Without the bound of one block an SM, ptxas saves registers by issuing loads one at a time.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    run_grid(const __grid_constant__ Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  const Position at{blockIdx.x, static_cast<int>(threadIdx.x)};
#pragma unroll
  for (int phase = 0; phase < Kernel::kPhases; ++phase) {
    if (phase > 0) __syncthreads();
    kernel(phase, at, shared);
  }
}

/// Loads the kernels that it is asked to launch. Loading one at its first launch may wait for all
/// work on the device.
class CudaLoader {
 public:
  explicit CudaLoader(int index) : context_(primary_context(index)) {}

  template <class... Kernels>
  void load() const {
    const ContextScope scope(context_);
    cudaFuncAttributes attributes{};
    (check_cuda(cudaFuncGetAttributes(&attributes, run_grid<Kernels>), "loading a kernel"), ...);
  }

  template <class Kernel>
  void launch(const Kernel& /*kernel*/, std::int64_t /*blocks*/, Stream /*stream*/) const {
    load<Kernel>();
  }

 private:
  CUcontext context_;
};

class CudaLauncher {
 public:
  explicit CudaLauncher(int index) : context_(primary_context(index)) {}

  template <class Kernel>
  void launch(const Kernel& kernel, std::int64_t blocks, Stream stream) const {
    if (blocks == 0) return;
    if (blocks > std::numeric_limits<int>::max()) {
      throw Error(concat("a kernel of ", blocks, " blocks is more than CUDA can launch"));
    }
    const ContextScope scope(context_);
    void* arguments[] = {const_cast<Kernel*>(&kernel)};
    check_cuda(cudaLaunchKernel(run_grid<Kernel>, static_cast<unsigned>(blocks), Kernel::kThreads,
                                arguments, 0, static_cast<cudaStream_t>(stream.handle)),
               "cudaLaunchKernel");
  }

 private:
  CUcontext context_;
};

}  // namespace tokenferry::device
