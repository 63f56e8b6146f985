#include "tokenferry/expert_group.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/environment.hpp"
#include "device/cpu/block_cache.hpp"
#include "ep/arguments.hpp"
#include "ep/engine.hpp"

namespace tokenferry {
namespace {

class Alone final : public Collective {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    std::ranges::copy(mine, all.begin());
  }
};

Allocator default_allocator(std::shared_ptr<device::Backend> backend) {
  return [backend = std::move(backend), cache = device::BlockCache()](
             const std::vector<std::int64_t>& shape, DType dtype) mutable {
    Tensor tensor{TensorView::contiguous(nullptr, dtype, shape, backend->device()), nullptr};
    const auto bytes = std::max<std::int64_t>(1, tensor.elements() * dtype.bytes());
    const bool cached =
        tensor.device.kind == DeviceKind::cpu && bytes >= device::BlockCache::kSmallest;
    tensor.owner = cached ? cache.allocate(bytes) : backend->allocate(bytes);
    tensor.data = tensor.owner.get();
    return tensor;
  };
}

std::unique_ptr<ep::Engine> make_engine(ExpertGroupOptions options, Collective& collective) {
  ep::check_options(options, collective);
  auto backend = device::open_backend(options.device);
  auto kernels = options.device.kind == DeviceKind::cpu
                     ? ep::cpu_kernels(environment::threads(collective.size()))
                     : ep::cuda_kernels(options.device.index);
  if (!options.allocator) options.allocator = default_allocator(backend);
  return std::make_unique<ep::Engine>(std::move(options), collective, std::move(backend),
                                      std::move(kernels));
}

}  // namespace

ExpertGroup::ExpertGroup(ExpertGroupOptions options) {
  Alone alone;
  engine_ = make_engine(std::move(options), alone);
}

ExpertGroup::ExpertGroup(ExpertGroupOptions options, Collective& collective)
    : engine_(make_engine(std::move(options), collective)) {}

ExpertGroup::ExpertGroup(ExpertGroup&&) noexcept = default;
ExpertGroup& ExpertGroup::operator=(ExpertGroup&&) noexcept = default;
ExpertGroup::~ExpertGroup() = default;

std::vector<std::int32_t> ExpertGroup::local_experts() const {
  const ep::Shape& shape = engine_->shape();
  std::vector<std::int32_t> experts(shape.placement.count(shape.rank));
  std::iota(experts.begin(), experts.end(), shape.placement.first(shape.rank));
  return experts;
}

Batch ExpertGroup::dispatch(const TensorView& x, const TensorView& topk_ids,
                            const TensorView& topk_weights, Stream stream) {
  return engine_->dispatch(x, topk_ids, topk_weights, stream);
}

Tensor ExpertGroup::combine(const TensorView& expert_out, const Batch& batch,
                            CombineOptions options) {
  return engine_->combine(expert_out, batch, options);
}

void ExpertGroup::check() { engine_->check(); }

ExpertGroupStats ExpertGroup::stats() const { return engine_->stats(); }

void ExpertGroup::close() { engine_->close(); }

}  // namespace tokenferry
