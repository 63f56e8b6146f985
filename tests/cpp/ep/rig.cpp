#include "ep/rig.hpp"

#include "ep/cuda/grid_kernels.hpp"
#include "fabric/network/cuda/grid_coder.hpp"

namespace tokenferry::ep {

Rig::Rig(Path path, ExpertGroupOptions options, testing::ThreadRank& self, Tuning tuning) {
  using testing::ModelLauncher;
  Engine::Parts parts{device::open_cpu(), cpu_kernels(2), fabric::cpu_coder(1)};
  if (path != Path::cpu) {
    gpu_ = std::make_shared<testing::ModelGpu>(path == Path::gpu_peers);
    parts = {gpu_, std::make_unique<GridKernels<ModelLauncher>>(ModelLauncher(*gpu_)),
             std::make_unique<fabric::GridCoder<ModelLauncher>>(ModelLauncher(*gpu_))};
  }
  // As NCCL does, where the other paths are like Gloo.
  if (path == Path::gpu_peers)
    self.synchronize = [gpu = gpu_](Stream one) { gpu->synchronize(one); };
  options.allocator = [backend = parts.backend](const std::vector<std::int64_t>& shape,
                                                DType dtype) {
    Tensor tensor{TensorView::contiguous(nullptr, dtype, shape), nullptr};
    tensor.owner = backend->allocate(tensor.elements() * dtype.bytes());
    tensor.data = tensor.owner.get();
    return tensor;
  };
  engine_ = std::make_unique<Engine>(options, self.shared(), std::move(tuning), std::move(parts));
}

}  // namespace tokenferry::ep
