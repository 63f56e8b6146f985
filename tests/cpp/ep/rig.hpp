#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <random>
#include <vector>

#include "ep/cuda/grid_kernels.hpp"
#include "ep/engine.hpp"
#include "support/elements.hpp"
#include "support/model_gpu.hpp"
#include "support/thread_ranks.hpp"

namespace tokenferry::ep {

enum class Path : std::uint8_t { cpu, gpu_peers, gpu_through_host };

inline auto every_path() {
  return ::testing::Values(Path::cpu, Path::gpu_peers, Path::gpu_through_host);
}

inline std::string path_name(const ::testing::TestParamInfo<Path>& path) {
  return std::array{"Cpu", "GpuPeers", "GpuThroughHost"}[static_cast<int>(path.param)];
}

/// One rank's engine, with the CPU's kernels or with the GPU's on a model of one.
class Rig {
 public:
  Rig(Path path, ExpertGroupOptions options, Collective& collective) {
    std::shared_ptr<device::Backend> backend = device::open_cpu();
    auto kernels = cpu_kernels(2);
    if (path != Path::cpu) {
      backend = gpu_ = std::make_shared<testing::ModelGpu>(path == Path::gpu_peers);
      kernels =
          std::make_unique<GridKernels<testing::ModelLauncher>>(testing::ModelLauncher(*gpu_));
    }
    options.allocator = [backend](const std::vector<std::int64_t>& shape, DType dtype) {
      Tensor tensor{TensorView::contiguous(nullptr, dtype, shape), nullptr};
      tensor.owner = backend->allocate(tensor.elements() * dtype.bytes());
      tensor.data = tensor.owner.get();
      return tensor;
    };
    engine_ = std::make_unique<Engine>(options, collective, backend, std::move(kernels));
  }

  Engine* operator->() { return engine_.get(); }
  Stream new_stream() { return {gpu_ ? gpu_->make_stream().get() : nullptr}; }
  void synchronize(Stream stream) {
    if (gpu_) gpu_->synchronize(stream);
  }

 private:
  std::shared_ptr<testing::ModelGpu> gpu_;
  std::unique_ptr<Engine> engine_;
};

/// One rank's arguments to a dispatch.
struct Tokens {
  DType dtype;
  std::int64_t count;
  std::int64_t hidden;
  std::int64_t top_k;
  std::int64_t stride;
  std::vector<std::byte> rows;
  std::vector<std::int64_t> ids;
  std::vector<float> weights;

  Tokens(const ExpertGroupOptions& options, std::int64_t tokens, std::mt19937& random)
      : dtype(options.dtype),
        count(tokens),
        hidden(options.hidden),
        top_k(options.top_k),
        stride(hidden + std::array{0, 0, 1, 8}[random() % 4]),
        rows(count * stride * dtype.bytes()) {
    std::normal_distribution<float> normal;
    for (std::int64_t i = 0; i < count * stride; ++i)
      testing::write_element(dtype, rows.data(), i, normal(random));
    std::uniform_int_distribution<std::int64_t> expert(0, options.num_experts - 1);
    for (std::int64_t i = 0; i < count * top_k; ++i) {
      ids.push_back(random() % 5 == 0 ? -1 : expert(random));
      weights.push_back(ids.back() < 0 ? NAN : normal(random));
    }
  }

  [[nodiscard]] float value(std::int64_t token, std::int64_t column) const {
    return testing::read_element(dtype, rows.data(), (token * stride) + column);
  }

  Batch dispatch(Rig& rig, Stream stream = {}) {
    auto x = TensorView::contiguous(rows.data(), dtype, {count, hidden});
    x.strides[0] = stride;
    return rig->dispatch(x, TensorView::contiguous(ids.data(), kInt64, {count, top_k}),
                         TensorView::contiguous(weights.data(), kFloat32, {count, top_k}), stream);
  }
};

}  // namespace tokenferry::ep
