#include "tokenferry/expert_group.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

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

ep::DispatchRequest request_of(const TensorView& x, const TensorView& ids,
                               const TensorView& weights, const DispatchOptions& options) {
  return {.x = x,
          .ids = ids,
          .weights = weights,
          .scales = options.scales,
          .fp8 = options.fp8,
          .int8 = options.int8};
}

Batch batch_of(const ep::Outcome& outcome) {
  return {.x = outcome.planes[0],
          .offsets = outcome.offsets,
          .counts = outcome.counts,
          .weights = outcome.weights,
          .group_tokens = outcome.routing->layout.group_tokens,
          .routing = outcome.routing,
          .scales = outcome.planes.size() > 1 ? outcome.planes[1] : Tensor{}};
}

}  // namespace

ExpertGroup::ExpertGroup(ExpertGroupOptions options)
    : engine_(std::make_unique<ep::Engine>(std::move(options), std::make_shared<Alone>())) {}

ExpertGroup::ExpertGroup(ExpertGroupOptions options, Collective& collective)
    : engine_(std::make_unique<ep::Engine>(
          std::move(options), std::shared_ptr<Collective>(std::shared_ptr<void>(), &collective),
          ep::Tuning{.borrowed = true})) {}

ExpertGroup::ExpertGroup(ExpertGroupOptions options, const std::shared_ptr<Collective>& collective)
    : engine_(std::make_unique<ep::Engine>(std::move(options), collective)) {}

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
                            const TensorView& topk_weights, const DispatchOptions& options) {
  const auto request = request_of(x, topk_ids, topk_weights, options);
  return wait(PendingBatch{engine_->dispatch(request, {options.stream})}, options.stream);
}

Tensor ExpertGroup::combine(const TensorView& expert_out, const Batch& batch,
                            CombineOptions options) {
  const ep::Followup request{batch.routing, {expert_out}, options.weighted};
  return wait(PendingTensor{engine_->combine(request, {options.stream})}, options.stream);
}

PendingBatch ExpertGroup::begin_dispatch(const TensorView& x, const TensorView& topk_ids,
                                         const TensorView& topk_weights,
                                         const DispatchOptions& options) {
  return {
      engine_->dispatch(request_of(x, topk_ids, topk_weights, options), {options.stream, true})};
}

PendingTensor ExpertGroup::begin_combine(const TensorView& expert_out, const Batch& batch,
                                         CombineOptions options) {
  return {
      engine_->combine({batch.routing, {expert_out}, options.weighted}, {options.stream, true})};
}

Batch ExpertGroup::wait(const PendingBatch& pending, Stream stream) {
  return batch_of(engine_->finish(pending.operation, stream));
}

Tensor ExpertGroup::wait(const PendingTensor& pending, Stream stream) {
  return engine_->finish(pending.operation, stream).planes[0];
}

void ExpertGroup::check() { engine_->check(); }

ExpertGroupStats ExpertGroup::stats() const { return engine_->stats(); }

void ExpertGroup::close() { engine_->close(); }

}  // namespace tokenferry
