#include "ep/arguments.hpp"

#include <algorithm>
#include <limits>

#include "core/check.hpp"
#include "core/deadline.hpp"
#include "core/tensor_text.hpp"
#include "ep/tables.hpp"

namespace tokenferry::ep {
namespace {

constexpr std::int64_t kMostRows = std::numeric_limits<std::int32_t>::max();

bool is_row_type(DType dtype) {
  return dtype == kBFloat16 || dtype == kFloat16 || dtype == kFloat32;
}

struct Argument {
  const char* operation;
  const char* name;
  const TensorView& tensor;

  /// `rows` of -1 allows any number.
  void require_matrix(Device device, std::int64_t rows, std::int64_t columns) const {
    if (tensor.dims != 2 || (rows >= 0 && tensor.shape[0] != rows) || tensor.shape[1] != columns) {
      refuse(operation, name, " must have shape [", rows >= 0 ? concat(rows) : "tokens", ", ",
             columns, "], got ", shape_text(tensor));
    }
    if (tensor.device != device) {
      refuse(operation, name, " must be on ", to_string(device), ", got ",
             to_string(tensor.device));
    }
    if (tensor.data == nullptr && tensor.shape[0] > 0) refuse(operation, name, " has no data");
  }

  void require_type(bool allowed, const std::string& wanted) const {
    if (!allowed) refuse(operation, name, " must be ", wanted, ", got ", to_string(tensor.dtype));
  }

  void require_integers() const {
    require_type(tensor.dtype == kInt32 || tensor.dtype == kInt64, "int32 or int64");
  }

  void require_rows(Device device, std::int64_t rows, std::int64_t columns, DType dtype) const {
    require_matrix(device, rows, columns);
    if (tensor.dtype != dtype) require_type(false, to_string(dtype));
    if (tensor.strides[1] != 1 && columns > 1 && tensor.shape[0] > 0) {
      refuse(operation, name, " must have stride 1 along a row, got ", tensor.strides[1]);
    }
  }
};

void check_ids(const Argument& ids, const ExpertGroupOptions& options, std::int64_t tokens) {
  ids.require_matrix(options.device, tokens, options.top_k);
  ids.require_integers();
}

void check_weights(const Argument& weights, const ExpertGroupOptions& options,
                   std::int64_t tokens) {
  const DType dtype = weights.tensor.dtype;
  weights.require_matrix(options.device, tokens, options.top_k);
  weights.require_type(is_row_type(dtype) || dtype == kFloat64, "floating");
}

std::int64_t most_rows(const ExpertGroupOptions& options, int ranks) {
  const std::int64_t slots = ranks * options.max_tokens * options.top_k;
  const std::int64_t padding =
      divide_up(options.num_experts, ranks) * (options.expert_alignment - 1);
  return round_up(slots + padding, options.expert_alignment);
}

void check_fixed_shapes(const ExpertGroupOptions& options, std::int64_t expert_rows, int ranks) {
  const char* operation = "ExpertGroup";
  if (!options.static_shapes) {
    if (options.max_rows != 0) refuse(operation, "max_rows needs static=True");
    return;
  }
  // Half, since a row that finds no room is numbered before it is left out.
  require_range(operation, "with static=True, ranks * max_tokens * top_k and the padding",
                most_rows(options, ranks), 1, kMostRows / 2);
  if (options.max_rows != 0)
    require_range(operation, "max_rows", options.max_rows, 1, kMostRows / 2);
  require_range(operation, "the rows of all local experts",
                expert_rows * divide_up(options.num_experts, ranks), 0, kMostRows / 2);
}

void check_followup(const ExpertGroupOptions& options, const char* operation, Call call,
                    const Followup& request) {
  const bool sums = call == Call::combine;
  const std::int64_t tokens = request.routing->tokens;
  const std::int64_t rows = request.routing->layout.rows;
  if (request.planes.empty()) refuse(operation, "there must be rows to send");
  for (const TensorView& plane : request.planes) {
    const bool first = &plane == request.planes.data();
    const bool own_kind = first && !request.any_rows;
    const Argument argument{operation, sums && first ? "expert_out" : "x", plane};
    argument.require_rows(options.device, sums ? rows : tokens,
                          own_kind ? options.hidden : std::max<std::int64_t>(plane.shape[1], 1),
                          own_kind ? options.dtype : plane.dtype);
    if (sums || (first && request.weighted)) {
      argument.require_type(is_row_type(plane.dtype), "bfloat16, float16 or float32");
    }
  }
  if (!request.extra) return;
  if (!sums && !request.weighted) refuse(operation, "dot products need weighted rows");
  const TensorView& first = request.planes[0];
  Argument{operation, sums ? "out" : "expert_out", *request.extra}.require_rows(
      options.device, sums ? tokens : rows, first.shape[1], first.dtype);
}

}  // namespace

std::int64_t fixed_rows(const ExpertGroupOptions& options, int ranks) {
  return options.max_rows != 0 ? options.max_rows : most_rows(options, ranks);
}

Shape checked_shape(const ExpertGroupOptions& options, std::int64_t expert_rows,
                    const Collective& collective) {
  const char* operation = "ExpertGroup";
  require_range(operation, "num_experts", options.num_experts, 1, 1 << 20);
  require_range(operation, "hidden", options.hidden, 1, 1 << 28);
  require_range(operation, "top_k", options.top_k, 1, kMaxTopK);
  require_range(operation, "max_tokens", options.max_tokens, 1, kMostRows / options.top_k);
  require_range(operation, "expert_alignment", options.expert_alignment, 1, 1 << 16);
  require_range(operation, "the number of ranks", collective.size(), 1, fabric::kMostRanks);
  require_range(operation, "rank", collective.rank(), 0, collective.size() - 1);
  check_timeout(operation, options.timeout);
  if (!is_row_type(options.dtype)) {
    refuse(operation, "dtype must be bfloat16, float16 or float32, got ", to_string(options.dtype));
  }
  check_fixed_shapes(options, expert_rows, collective.size());
  const plan::Placement placement{static_cast<int>(options.num_experts), collective.size()};
  return {placement, collective.rank(), static_cast<int>(options.top_k), options.invariant};
}

fabric::Settings shared_settings(const ExpertGroupOptions& options, std::int64_t expert_rows) {
  return {{"backend", "native"},
          {"num_experts", concat(options.num_experts)},
          {"hidden", concat(options.hidden)},
          {"top_k", concat(options.top_k)},
          {"max_tokens", concat(options.max_tokens)},
          {"dtype", to_string(options.dtype)},
          {"device", options.device.kind == DeviceKind::cpu ? "cpu" : "cuda"},
          {"invariant", options.invariant ? "True" : "False"},
          {"expert_alignment", concat(options.expert_alignment)},
          {"static", options.static_shapes ? "True" : "False"},
          {"max_rows", concat(options.max_rows)},
          {"expert_rows", concat(expert_rows)}};
}

void read_dispatch(const ExpertGroupOptions& options, const DispatchRequest& request,
                   Operation& operation) {
  if (request.fp8 && request.int8) refuse("dispatch", "fp8 and int8 exclude each other");
  const DType narrow_type = request.int8 ? kInt8 : kFloat8E4M3;
  const TensorView& x = request.x;
  Argument{"dispatch", request.scales ? "x's values" : "x", x}.require_rows(
      options.device, -1, options.hidden, request.scales ? narrow_type : options.dtype);
  const std::int64_t tokens = x.shape[0];
  if (tokens < 0 || tokens > options.max_tokens) {
    refuse("dispatch", "x must have at most max_tokens = ", options.max_tokens, " rows, got ",
           tokens);
  }
  if (request.scales) {
    Argument{"dispatch", "x's scales", *request.scales}.require_rows(
        options.device, tokens, Payload::scale_columns(narrow_type, options.hidden), kFloat32);
  }
  require_range("apply", "parts", request.parts, 1, kMostParts);
  check_ids({"dispatch", "topk_ids", request.ids}, options, tokens);
  if (!request.padded)
    check_weights({"dispatch", "topk_weights", request.weights}, options, tokens);

  Routing& routing = *operation.new_routing;
  routing.tokens = tokens;
  routing.placement_map = request.placement_map;
  if (request.placement_map) routing.shape.placement = request.placement_map->on_host();
  operation.routing = operation.new_routing;
  operation.quantises = (request.fp8 || request.int8) && !request.scales;
  operation.with_slots = request.with_slots;
  operation.zeroes_tail = request.zeroes_tail;
  operation.parts = request.parts;
  operation.padded = request.padded;
  if (operation.quantises) {
    operation.payload = Payload::quantised(narrow_type, options.hidden);
  } else {
    operation.payload.add(x);
    if (request.scales) operation.payload.add(*request.scales);
  }
}

void check_padded(const ExpertGroupOptions& options, std::int64_t expert_rows, int local_experts,
                  const DispatchRequest& request) {
  const char* operation = "dispatch";
  if (!request.padded || expert_rows == 0 || !options.invariant || request.scales || request.int8 ||
      request.fp8 != request.padded->scales.has_value()) {
    refuse(operation, "a padded batch needs a group made for it, and scales only with FP8");
  }
  const PaddedBatch& batch = *request.padded;
  Argument{operation, "rows", batch.rows}.require_rows(options.device, local_experts * expert_rows,
                                                       options.hidden,
                                                       request.fp8 ? kFloat8E4M3 : options.dtype);
  Argument{operation, "counts", batch.counts}.require_rows(options.device, 1, local_experts,
                                                           kInt32);
  if (batch.scales) {
    const bool packed = batch.scales->dtype == kInt32;
    const std::int64_t columns = divide_up(options.hidden, kScaledRun) / (packed ? 4 : 1);
    Argument{operation, "scales", *batch.scales}.require_rows(
        options.device, local_experts * columns, expert_rows, packed ? kInt32 : kFloat32);
  }
  if (batch.running_counts) {
    const Argument argument{operation, "the running counts", *batch.running_counts};
    argument.require_matrix(options.device, 1, local_experts);
    argument.require_integers();
  }
}

void check_late_weights(const ExpertGroupOptions& options, std::int64_t expert_rows,
                        const Followup& request) {
  if (!request.late_weights || expert_rows == 0) {
    refuse("combine", "only a padded batch takes its weights now");
  }
  check_ids({"combine", "topk_ids", request.late_weights->ids}, options, request.routing->tokens);
  check_weights({"combine", "topk_weights", request.late_weights->weights}, options,
                request.routing->tokens);
}

void read_followup(const ExpertGroupOptions& options, const void* group, Call call,
                   const Followup& request, Operation& operation) {
  operation.name = name_of(call);
  if (!request.routing || request.routing->group.get() != group) {
    refuse(operation.name, "batch must come from this group's dispatch");
  }
  check_followup(options, operation.name, call, request);
  operation.call = call;
  operation.zeroes_tail = true;
  operation.weighted = request.weighted;
  operation.routing = request.routing;
  operation.extra = request.extra;
  operation.late_weights = request.late_weights;
  for (const TensorView& plane : request.planes) operation.payload.add(plane);
}

void refuse_id(const ExpertGroupOptions& options, BadId bad) {
  refuse("dispatch", "topk_ids must be from -1 to ", options.num_experts - 1, ", got ", bad.id,
         " at [", bad.position / options.top_k, ", ", bad.position % options.top_k, "]");
}

}  // namespace tokenferry::ep
