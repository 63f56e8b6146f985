#include "ep/rig.hpp"

namespace tokenferry::ep {

Rig::Rig(Path path, const ExpertGroupOptions& options, testing::ThreadRank& self, Tuning tuning)
    : Rig(
          path, options,
          [&] {
            // As NCCL does, where the other paths are like Gloo.
            if (path == Path::gpu_peers && !options.static_shapes)
              self.gpu = stand_in::Gpu(self.rank());
            return self.shared();
          }(),
          std::move(tuning)) {}

Rig::Rig(Path path, ExpertGroupOptions options, const std::shared_ptr<Collective>& ranks,
         Tuning tuning)
    : on_gpu_(path != Path::cpu), gpu_(ranks->rank()) {
  if (on_gpu_) gpu_.allow_peer_access(path == Path::gpu_peers);
  options.device = device();
  options.allocator = [this](const std::vector<std::int64_t>& shape, DType dtype) {
    Tensor tensor{TensorView::contiguous(nullptr, dtype, shape, device()), nullptr};
    const std::size_t bytes = tensor.elements() * dtype.bytes();
    tensor.data = stand_in::allocate_managed(bytes);
    tensor.owner = std::shared_ptr<void>(tensor.data, stand_in::free_managed);
    if (on_gpu_) results_.push_back(tensor.owner);
    return tensor;
  };
  engine_ = std::make_unique<Engine>(options, ranks, std::move(tuning));
}

}  // namespace tokenferry::ep
