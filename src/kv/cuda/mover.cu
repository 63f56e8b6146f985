#include "device/cuda/launcher.cuh"
#include "kv/cuda/staged_mover.hpp"

namespace tokenferry::kv {

std::unique_ptr<Mover> cuda_mover(const MoverOptions& options) {
  const device::CudaLauncher launcher(options.backend.device().index);
  return std::make_unique<StagedMover>(options, [launcher](const PageArgs& args, Stream stream) {
    launch_pages(launcher, args, stream);
  });
}

}  // namespace tokenferry::kv
