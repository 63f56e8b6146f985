#include "ep/arguments.hpp"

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

  void require_rows(const ExpertGroupOptions& options, std::int64_t rows) const {
    require_matrix(options.device, rows, options.hidden);
    if (tensor.dtype != options.dtype) require_type(false, to_string(options.dtype));
    if (tensor.strides[1] != 1 && options.hidden > 1 && tensor.shape[0] > 0) {
      refuse(operation, name, " must have stride 1 along a row, got ", tensor.strides[1]);
    }
  }
};

}  // namespace

void check_options(const ExpertGroupOptions& options, const Collective& collective) {
  const char* operation = "ExpertGroup";
  require_range(operation, "num_experts", options.num_experts, 1, 1 << 20);
  require_range(operation, "hidden", options.hidden, 1, 1 << 28);
  require_range(operation, "top_k", options.top_k, 1, kMaxTopK);
  require_range(operation, "max_tokens", options.max_tokens, 1, kMostRows / options.top_k);
  require_range(operation, "expert_alignment", options.expert_alignment, 1, 1 << 16);
  require_range(operation, "the number of ranks", collective.size(), 1, 1024);
  require_range(operation, "rank", collective.rank(), 0, collective.size() - 1);
  check_timeout(operation, options.timeout);
  if (!is_row_type(options.dtype)) {
    refuse(operation, "dtype must be bfloat16, float16 or float32, got ", to_string(options.dtype));
  }
}

fabric::Settings shared_settings(const ExpertGroupOptions& options) {
  return {{"num_experts", concat(options.num_experts)},
          {"hidden", concat(options.hidden)},
          {"top_k", concat(options.top_k)},
          {"max_tokens", concat(options.max_tokens)},
          {"dtype", to_string(options.dtype)},
          {"device", options.device.kind == DeviceKind::cpu ? "cpu" : "cuda"},
          {"invariant", options.invariant ? "True" : "False"},
          {"expert_alignment", concat(options.expert_alignment)}};
}

void check_dispatch(const ExpertGroupOptions& options, const TensorView& x, const TensorView& ids,
                    const TensorView& weights) {
  Argument{"dispatch", "x", x}.require_rows(options, -1);
  const std::int64_t tokens = x.shape[0];
  if (tokens < 0 || tokens > options.max_tokens) {
    refuse("dispatch", "x must have at most max_tokens = ", options.max_tokens, " rows, got ",
           tokens);
  }
  const Argument ids_argument{"dispatch", "topk_ids", ids};
  ids_argument.require_matrix(options.device, tokens, options.top_k);
  ids_argument.require_type(ids.dtype == kInt32 || ids.dtype == kInt64, "int32 or int64");
  const Argument weights_argument{"dispatch", "topk_weights", weights};
  weights_argument.require_matrix(options.device, tokens, options.top_k);
  weights_argument.require_type(is_row_type(weights.dtype) || weights.dtype == kFloat64,
                                "floating");
}

void check_combine(const ExpertGroupOptions& options, const TensorView& expert_out,
                   std::int64_t rows) {
  Argument{"combine", "expert_out", expert_out}.require_rows(options, rows);
}

}  // namespace tokenferry::ep
