#include "tokenferry/tensor.hpp"

#include <utility>

#include "core/check.hpp"
#include "core/tensor_text.hpp"

namespace tokenferry {

TensorView TensorView::contiguous(void* data, DType dtype, const std::vector<std::int64_t>& shape,
                                  Device device) {
  require_range("TensorView", "the number of dimensions", shape.size(), 0, kMaxDims);
  TensorView view{data, dtype, device, static_cast<int>(shape.size())};
  std::int64_t stride = 1;
  for (int dim = view.dims - 1; dim >= 0; --dim) {
    view.shape[dim] = shape[dim];
    view.strides[dim] = stride;
    stride *= shape[dim];
  }
  return view;
}

std::int64_t TensorView::elements() const {
  std::int64_t product = 1;
  for (int dim = 0; dim < dims; ++dim) product *= shape[dim];
  return product;
}

std::string to_string(DType dtype) {
  if (dtype == kFloat8E4M3) return "float8_e4m3fn";
  const int bits = dtype.bits;
  switch (dtype.code) {
    case 0:
      return concat("int", bits);
    case 1:
      return concat("uint", bits);
    case 2:
      return concat("float", bits);
    case 4:
      return concat("bfloat", bits);
    case 5:
      return concat("complex", bits);
    case 6:
      return "bool";
    default:
      return concat("a ", bits, "-bit type with DLPack code ", int{dtype.code});
  }
}

std::string to_string(Device device) {
  return device.kind == DeviceKind::cpu ? "cpu" : concat("cuda:", device.index);
}

std::string shape_text(const TensorView& tensor, int first) {
  std::string text = "[";
  for (int dim = first; dim < tensor.dims; ++dim) {
    text += concat(dim == first ? "" : ", ", tensor.shape[dim]);
  }
  return text + "]";
}

}  // namespace tokenferry
