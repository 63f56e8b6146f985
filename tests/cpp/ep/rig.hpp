#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <random>
#include <vector>

#include "ep/engine.hpp"
#include "stand_in/stand_in.hpp"
#include "support/elements.hpp"
#include "support/thread_ranks.hpp"

namespace tokenferry::ep {

enum class Path : std::uint8_t { cpu, gpu_peers, gpu_through_host };

inline auto every_path() {
  return ::testing::Values(Path::cpu, Path::gpu_peers, Path::gpu_through_host);
}

inline std::string path_name(const ::testing::TestParamInfo<Path>& path) {
  return std::array{"Cpu", "GpuPeers", "GpuThroughHost"}[static_cast<int>(path.param)];
}

/// Sets the size from which copy engines take over, for the groups that are made meanwhile.
class CopyFrom {
 public:
  // NOLINTBEGIN(concurrency-mt-unsafe): no rank runs yet, or any more.
  explicit CopyFrom(const char* bytes) { setenv("TOKENFERRY_COPY_BYTES", bytes, 1); }
  CopyFrom(const CopyFrom&) = delete;
  CopyFrom& operator=(const CopyFrom&) = delete;
  ~CopyFrom() { unsetenv("TOKENFERRY_COPY_BYTES"); }
  // NOLINTEND(concurrency-mt-unsafe)
};

/// One rank's engine, on the CPU or on the stand-in's GPU of the rank's number.
class Rig {
 public:
  Rig(Path path, const ExpertGroupOptions& options, testing::ThreadRank& self, Tuning tuning = {});
  Rig(Path path, ExpertGroupOptions options, const std::shared_ptr<Collective>& ranks,
      Tuning tuning);

  Engine* operator->() { return engine_.get(); }
  [[nodiscard]] const stand_in::Gpu& gpu() const { return gpu_; }
  [[nodiscard]] Device device() const { return on_gpu_ ? gpu_.device() : Device{}; }
  [[nodiscard]] Stream new_stream() const { return on_gpu_ ? gpu_.new_stream() : Stream{}; }
  void synchronize(Stream stream = {}) const {
    if (on_gpu_) gpu_.synchronize(stream);
  }

  /// Of the batch's own rows, and waiting at once.
  Tensor combine(const Outcome& batch, bool weighted = true, Stream stream = {}) {
    const auto call = engine_->combine({batch.routing, batch_rows(batch), weighted}, {stream});
    return engine_->finish(call, stream).planes[0];
  }

  static std::vector<TensorView> batch_rows(const Outcome& batch) { return {batch.planes[0]}; }

 private:
  bool on_gpu_;
  stand_in::Gpu gpu_;
  // A caching allocator would not reuse a result's memory before its stream has passed it.
  std::vector<std::shared_ptr<void>> results_;
  std::unique_ptr<Engine> engine_;
};

/// One rank's arguments to a dispatch.
struct Tokens {
  DType dtype;
  std::int64_t count;
  std::int64_t hidden;
  std::int64_t top_k;
  std::int64_t stride;
  stand_in::Vector<std::byte> rows;
  stand_in::Vector<std::int64_t> ids;
  stand_in::Vector<float> weights;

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

  DispatchRequest request(const Rig& rig) {
    auto x = TensorView::contiguous(rows.data(), dtype, {count, hidden}, rig.device());
    x.strides[0] = stride;
    return {x, TensorView::contiguous(ids.data(), kInt64, {count, top_k}, rig.device()),
            TensorView::contiguous(weights.data(), kFloat32, {count, top_k}, rig.device())};
  }

  Outcome dispatch(Rig& rig, Stream stream = {}) {
    return rig->finish(rig->dispatch(request(rig), {stream}), stream);
  }
};

}  // namespace tokenferry::ep
