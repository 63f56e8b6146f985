#include "device/cuda/launcher.cuh"
#include "kv/cuda/piece_kernels.hpp"
#include "kv/cuda/staged_mover.hpp"

namespace tokenferry::kv {

std::unique_ptr<Mover> cuda_mover(const MoverOptions& options) {
  const device::CudaLoader loader(options.backend.device().index);
  for (const Layer& layer : options.layout.layers)
    launch_piece(loader, options.direction, layer, {}, {});
  const device::CudaLauncher launcher(options.backend.device().index);
  return std::make_unique<StagedMover>(options, [launcher](Direction direction, const Layer& layer,
                                                           const Piece& piece, Stream stream) {
    launch_piece(launcher, direction, layer, piece, stream);
  });
}

}  // namespace tokenferry::kv
