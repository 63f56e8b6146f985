#pragma once

#include <gtest/gtest.h>

#include "kv/cuda/piece_kernels.hpp"
#include "kv/cuda/staged_mover.hpp"
#include "kv/store.hpp"
#include "support/model_gpu.hpp"

namespace tokenferry::kv {

inline std::string mover_name(const ::testing::TestParamInfo<bool>& staged) {
  return std::array{"Cpu", "Staged"}[staged.param ? 1 : 0];
}

/// The CPU, or the GPU's mover and kernels on a model of one, with pins so small that copies meet
/// their bounds.
class TestHardware {
 public:
  TestHardware(bool staged, std::int64_t piece_bytes)
      : gpu_(staged ? std::make_shared<testing::ModelGpu>() : nullptr), piece_bytes_(piece_bytes) {}

  Hardware get() {
    return {[this](Device) { return gpu_ ? gpu_ : device::open_cpu(); },
            [this](const MoverOptions& options) { return make_mover(options); }, 4096};
  }

  [[nodiscard]] testing::ModelGpu* gpu() const { return gpu_.get(); }
  [[nodiscard]] const Pool& pool() const { return *pool_; }

 private:
  std::unique_ptr<Mover> make_mover(const MoverOptions& options) {
    pool_ = &options.pool;
    if (!gpu_) return cpu_mover(options);
    const auto launch = [launcher = testing::ModelLauncher(*gpu_)](
                            Direction direction, const Layer& layer, const Piece& piece,
                            Stream stream) {
      launch_piece(launcher, direction, layer, piece, stream);
    };
    return std::make_unique<StagedMover>(options, launch, piece_bytes_);
  }

  std::shared_ptr<testing::ModelGpu> gpu_;
  std::int64_t piece_bytes_;
  const Pool* pool_ = nullptr;
};

}  // namespace tokenferry::kv
