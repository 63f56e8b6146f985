#pragma once

#include <gtest/gtest.h>

#include "kv/client/store.hpp"
#include "stand_in/stand_in.hpp"

namespace tokenferry::kv {

inline std::string mover_name(const ::testing::TestParamInfo<bool>& on_gpu) {
  return std::array{"Cpu", "Gpu"}[on_gpu.param ? 1 : 0];
}

/// The CPU, or a GPU of the CUDA stand-in. By default, pins are so small that copies meet their
/// bounds.
class TestHardware {
 public:
  /// `staging_bytes` is for each mover, as in `cuda_mover`.
  TestHardware(bool on_gpu, std::int64_t staging_bytes, std::int64_t pin_bytes = 4096)
      : on_gpu_(on_gpu), staging_bytes_(staging_bytes), pin_bytes_(pin_bytes) {}

  Hardware get() {
    return {device::open_backend,
            [this](const MoverOptions& options) { return make_mover(options); }, pin_bytes_};
  }

  /// Null on the CPU.
  [[nodiscard]] const stand_in::Gpu* gpu() const { return on_gpu_ ? &gpu_ : nullptr; }
  [[nodiscard]] const PinnedPool& pool() const { return *pool_; }

  /// For a tensor whose memory is a `stand_in::Vector`.
  [[nodiscard]] TensorView on_device(TensorView view) const {
    if (on_gpu_) view.device = gpu_.device();
    return view;
  }

 private:
  std::unique_ptr<Mover> make_mover(const MoverOptions& options) {
    pool_ = options.pool;
    return on_gpu_ ? cuda_mover(options, staging_bytes_) : cpu_mover(options);
  }

  bool on_gpu_;
  stand_in::Gpu gpu_;
  std::int64_t staging_bytes_;
  std::int64_t pin_bytes_;
  const PinnedPool* pool_ = nullptr;
};

}  // namespace tokenferry::kv
