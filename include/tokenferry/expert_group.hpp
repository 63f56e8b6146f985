#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "tokenferry/collective.hpp"
#include "tokenferry/credentials.hpp"
#include "tokenferry/errors.hpp"
#include "tokenferry/tensor.hpp"

namespace tokenferry {

namespace ep {
class Engine;
struct Operation;
struct Routing;
}  // namespace ep

struct ExpertGroupOptions {
  std::int64_t num_experts = 0;
  std::int64_t hidden = 0;
  std::int64_t top_k = 0;       ///< At most 32.
  std::int64_t max_tokens = 0;  ///< Of one rank in one call.
  DType dtype = kBFloat16;      ///< kBFloat16, kFloat16 or kFloat32.
  Device device{};
  std::chrono::duration<double> timeout = std::chrono::minutes(30);
  /// Rows return singly, so that combine gives the same bits for any number of ranks.
  bool invariant = false;
  /// Each expert's rows are padded with zeros to a multiple of this.
  std::int64_t expert_alignment = 1;
  /// Makes the results, on `device`. By default the CPU reuses freed results and CUDA calls
  /// `cudaMalloc`, so a CUDA program should pass its caching allocator.
  Allocator allocator{};
  /// Called every few milliseconds of a long wait. What it throws ends the call and the group.
  std::function<void()> interrupt{};
  /// Every batch has `max_rows` rows and the host never waits, so a CUDA graph can capture the
  /// calls. Buffers are then sized by `max_tokens`, and `check` reports bad ids and missing room.
  bool static_shapes = false;
  std::int64_t max_rows = 0;  ///< 0 is enough for any routing.
  /// Between hosts, sends a token once to each host, and not once to each rank.
  bool relay = false;
  bool pack = false;  ///< Between hosts, packs 16-bit rows without loss.
  /// Ranks prove who they are, and what leaves a host, or a GPU for host memory, is sealed.
  std::optional<Credentials> credentials{};
};

/// The rows that one dispatch brought to this rank.
struct Batch {
  Tensor x;        ///< [rows, hidden], by local expert; within one, by (source rank, token, slot).
  Tensor offsets;  ///< int32 [local experts + 1], with the padding.
  Tensor counts;   ///< int32 [local experts], without it.
  Tensor weights;  ///< float32 [rows].
  std::int64_t group_tokens = 0;  ///< The tokens that all ranks together passed; -1 if static.
  std::shared_ptr<const ep::Routing> routing;
  Tensor scales;  ///< float32: [rows, ceil(hidden / 128)] with FP8 rows, [rows, 1] with INT8.
};

// Calls that have begun. `ExpertGroup::wait` gives their results.
struct PendingBatch {
  std::shared_ptr<ep::Operation> operation;
};
struct PendingTensor {
  std::shared_ptr<ep::Operation> operation;
};

struct DispatchOptions {
  Stream stream{};
  /// Rows travel and arrive as E4M3 values, each to be multiplied by the scale of its run of 128.
  bool fp8 = false;
  std::optional<TensorView> scales{};  ///< With these, `x` holds such values already.
  /// In place of `fp8`: the values are INT8, with one scale for a row.
  bool int8 = false;
};

struct CombineOptions {
  bool weighted = true;  ///< False adds the rows as they are.
  Stream stream{};
};

struct ExpertGroupStats {
  std::int64_t buffer_bytes = 0;      ///< Windows and tables that this rank holds now.
  std::int64_t replies_sent = 0;      ///< Rows that combine has returned to other ranks so far.
  std::int64_t replies_received = 0;  ///< And those that it has taken from them.
  std::int64_t copied_calls = 0;      ///< Calls whose rows it left to copy engines.
  std::int64_t network_bytes = 0;     ///< Sent to other hosts, as they went on the wire.
  bool through_host = false;          ///< Whether rows cross between ranks in host memory.
};

/// Takes tokens to their experts and back.
///
/// The constructor, `dispatch` and `combine` are collective: all ranks call them in one order. On
/// CUDA, inputs must stay alive until the stream has passed the call.
class ExpertGroup {
 public:
  /// A group of one rank.
  explicit ExpertGroup(ExpertGroupOptions options);
  /// `collective` is used only until the constructor returns. Rows between hosts go over UCX, whose
  /// libucp.so.0 the dynamic loader must then find.
  ExpertGroup(ExpertGroupOptions options, Collective& collective);
  /// Rows between hosts go over the all-to-all of `collective`, unless TOKENFERRY_TRANSPORT=ucx.
  /// The group then uses it until it closes, also from a thread of its own.
  ExpertGroup(ExpertGroupOptions options, const std::shared_ptr<Collective>& collective);
  ExpertGroup(ExpertGroup&&) noexcept;
  ExpertGroup& operator=(ExpertGroup&&) noexcept;
  ~ExpertGroup();

  /// This rank's global expert ids: contiguous, and within one of every other rank's in number.
  [[nodiscard]] std::vector<std::int32_t> local_experts() const;

  /// `x` is [T, hidden] with unit stride along a row. `topk_ids` (int32 or int64) and
  /// `topk_weights` (floating) are [T, top_k]. An id of -1 means no expert.
  Batch dispatch(const TensorView& x, const TensorView& topk_ids, const TensorView& topk_weights,
                 const DispatchOptions& options = {});

  /// Returns [T, hidden]: for each token, the sum over its slots of weight * row of `expert_out`.
  Tensor combine(const TensorView& expert_out, const Batch& batch, CombineOptions options = {});

  // The same two, without waiting for other ranks or for the device. The rows travel beside what
  // the caller queues next. Inputs must stay alive and unchanged until `wait`, or `close`.
  PendingBatch begin_dispatch(const TensorView& x, const TensorView& topk_ids,
                              const TensorView& topk_weights, const DispatchOptions& options = {});
  PendingTensor begin_combine(const TensorView& expert_out, const Batch& batch,
                              CombineOptions options = {});
  /// The result may be used on `stream`. Ranks need not wait in the same order.
  Batch wait(const PendingBatch& pending, Stream stream = {});
  Tensor wait(const PendingTensor& pending, Stream stream = {});

  /// Waits for the device, and throws if it failed or the group has ended.
  void check();

  [[nodiscard]] ExpertGroupStats stats() const;

  /// Leaves the group. Results stay valid.
  void close();

 private:
  std::unique_ptr<ep::Engine> engine_;
};

}  // namespace tokenferry
