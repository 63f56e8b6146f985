#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "ep/routing.hpp"
#include "observe/events.hpp"

namespace tokenferry::ep {

/// A matrix whose rows travel.
struct Plane {
  DType dtype;
  std::int64_t columns;
  const std::byte* data;
  std::int64_t stride;  ///< In bytes.
  std::int64_t at;      ///< Where it starts within a row that is sent.

  [[nodiscard]] std::int64_t bytes() const { return columns * dtype.bytes(); }
};

/// The matrices of one call. A row that is sent holds a row of each, side by side.
struct Payload {
  std::vector<Plane> planes;
  std::int64_t stride = 0;
  std::uint64_t format = 0;  ///< A fingerprint of the types and widths.

  void add(DType dtype, std::int64_t columns, const void* data = nullptr, std::int64_t step = 0) {
    const std::int64_t at =
        planes.empty() ? 0 : round_up(planes.back().at + planes.back().bytes(), 16);
    planes.push_back(
        {dtype, columns, static_cast<const std::byte*>(data), step * dtype.bytes(), at});
    stride = round_up(at + planes.back().bytes(), 64);
    format = mix(mix(mix(format, dtype.code), dtype.bits), columns);
  }
  void add(const TensorView& rows) { add(rows.dtype, rows.shape[1], rows.data, rows.strides[0]); }

  /// FP8 or INT8 values, and their scales.
  static Payload quantised(DType dtype, std::int64_t hidden) {
    Payload payload;
    payload.add(dtype, hidden);
    payload.add(kFloat32, scale_columns(dtype, hidden));
    return payload;
  }
  static Payload fp8(std::int64_t hidden) { return quantised(kFloat8E4M3, hidden); }
  static std::int64_t scale_columns(DType dtype, std::int64_t hidden) {
    return dtype == kInt8 ? 1 : divide_up(hidden, kScaledRun);
  }
};

/// A dispatch's own device memory, from its start to its finish; `RouteArgs` describes it.
struct Work {
  std::int32_t* counts;
  Slot* slots;
  std::int32_t* destination_rows;
  std::int32_t* scratch;
  std::byte* own_rows;
  std::int64_t bytes;

  struct Sizes {
    int bins;
    std::int64_t slots;
    std::int64_t scratch;
    std::int64_t own_bytes;
  };

  static Work in(std::byte* block, const Sizes& sizes) {
    BumpAllocator block_parts(block);
    return {
        block_parts.take<std::int32_t>(sizes.bins),   block_parts.take<Slot>(sizes.slots),
        block_parts.take<std::int32_t>(sizes.slots),  block_parts.take<std::int32_t>(sizes.scratch),
        block_parts.take<std::byte>(sizes.own_bytes), block_parts.bytes()};
  }
};

/// Where a dispatch writes, in a group whose experts each have a fixed run of rows. It then keeps a
/// copy of its own rows, and takes no weights: those come with the combine.
struct PaddedBatch {
  TensorView rows;
  /// [experts * columns, rows of an expert]: float32 scales, or int32 words of four exponents.
  std::optional<TensorView> scales;
  TensorView counts;                         ///< [1, experts]
  std::optional<TensorView> running_counts;  ///< Likewise. The counts are added to these.
};

/// For the combine of such a batch. A slot whose id is negative has no weight.
struct SlotWeights {
  TensorView ids;
  TensorView weights;
};

struct DispatchRequest {
  TensorView x;
  TensorView ids;
  TensorView weights;
  std::optional<TensorView> scales{};  ///< With these, `x` is quantised already.
  bool fp8 = false;
  bool power_of_two = false;  ///< Rounds FP8's scales up.
  bool with_slots = false;
  bool zeroes_tail = false;  ///< As in `Operation`.
  int parts = 1;             ///< As in `Header`.
  std::shared_ptr<const PlacementMap> placement_map{};
  std::optional<PaddedBatch> padded{};
  bool int8 = false;  ///< In place of `fp8`.
};

/// For a call that follows a dispatch's routing.
struct Followup {
  std::shared_ptr<const Routing> routing;
  std::vector<TensorView> planes;
  bool weighted = false;
  std::optional<TensorView> extra{};  ///< As in `Operation`.
  bool any_rows = false;              ///< Whether the first plane may differ from the group's rows.
  std::optional<SlotWeights> late_weights{};
};

struct Outcome {
  std::vector<Tensor> planes;
  Tensor weights;  ///< A dispatch's weights, or a scatter's dot products.
  // Of a dispatch.
  Tensor offsets;
  Tensor counts;
  Tensor slots;
  std::shared_ptr<const Routing> routing;
};

/// One call, from its start to its finish.
struct Operation {
  const char* name = name_of(Call::dispatch);
  Call call = Call::dispatch;
  bool weighted = false;  ///< Of the first plane; others never are.
  bool deferred = false;  ///< Whether the caller has other work before the finish.
  /// Of a batch with fixed shapes. A gradient adds up all rows, so none may hold rubbish.
  bool zeroes_tail = false;
  Stream stream{};        ///< Of the start.
  bool captured = false;  ///< Whether the start went into a graph.
  Payload payload;
  std::shared_ptr<const Routing> routing;
  std::shared_ptr<void> inputs;  ///< Keeps what the planes point into.

  // Of a dispatch.
  std::shared_ptr<Routing> new_routing;  ///< `routing`, to be filled in.
  bool quantises = false;
  bool with_slots = false;
  bool packs = false;  ///< As in `Header`.
  int parts = 1;
  Work work{};
  std::optional<PaddedBatch> padded;

  /// What a scatter takes dot products with, or where a combine writes its first plane.
  std::optional<TensorView> extra;

  std::optional<SlotWeights> late_weights;
  const Term* totals = nullptr;  ///< In place of the routing's.

  Signals signals{};
  int buffer_index = 0;   ///< Of its `fabric::BufferSlot`.
  bool received = false;  ///< Whether kernels have been queued to read the other ranks' rows.
  bool finished = false;
  std::exception_ptr failure;
  Outcome outcome;
  std::unique_ptr<observe::ExpertCall> trace;  ///< Null without an observer.

  [[nodiscard]] bool to_experts() const { return call != Call::combine; }
};

}  // namespace tokenferry::ep
