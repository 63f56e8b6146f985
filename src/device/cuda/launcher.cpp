#include "device/cuda/launcher.hpp"

#include <limits>

#include "core/check.hpp"

namespace tokenferry::device {

Launcher::Launcher(int index) : context_(primary_context(index)) {
  check_cuda(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, index),
             "cudaDeviceGetAttribute");
}

void Launcher::load_all(std::initializer_list<const void*> kernels) const {
  const ContextScope scope(context_);
  for (const void* kernel : kernels) {
    cudaFuncAttributes attributes{};
    check_cuda(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  }
}

void Launcher::launch_untyped(const void* kernel, Grid grid, Stream stream,
                              const void* arguments) const {
  if (grid.blocks == 0) return;
  if (grid.blocks > std::numeric_limits<int>::max()) {
    throw Error(concat("a kernel of ", grid.blocks, " blocks is more than CUDA can launch"));
  }
  const ContextScope scope(context_);
  void* first = const_cast<void*>(arguments);
  check_cuda(cudaLaunchKernel(kernel, static_cast<unsigned>(grid.blocks), grid.threads, &first,
                              grid.shared_bytes, static_cast<cudaStream_t>(stream.handle)),
             "cudaLaunchKernel");
}

}  // namespace tokenferry::device
