#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <utility>

#include "tokenferry/tensor.hpp"

// PyTorch's tensors and streams, without linking to it. Each function needs the GIL.
namespace tokenferry::python {

namespace nb = nanobind;

/// A view that owns nothing. `operation` and `name` go into the error for anything but a tensor.
TensorView view_of(const char* operation, const char* name, nb::handle tensor);

/// Where a tensor's memory was when this was made. The tensor must outlive its use, and keep its
/// storage; the storage may get new memory.
class StorageWatch {
 public:
  explicit StorageWatch(nb::handle tensor);
  /// Needs no GIL.
  [[nodiscard]] bool in_place() const { return memory() == first_; }

 private:
  using Memory = std::pair<void*, std::int64_t>;  // Its address and size.

  [[nodiscard]] Memory memory() const;

  void* implementation_;
  Memory first_;
};

Stream current_stream(Device device);

/// Makes PyTorch tensors on the device of `like`. It may be called without the GIL.
Allocator torch_allocator(nb::handle like);

/// The PyTorch tensor that `torch_allocator` made, or None for a tensor without an owner.
nb::object object_of(const Tensor& tensor);

/// A PyTorch tensor over memory that must outlive its use.
nb::object tensor_over(const TensorView& view);

/// A reference to `object` that any thread may drop, with or without the GIL.
std::shared_ptr<PyObject> share(nb::handle object);

/// Lets a GPU that is out of memory empty PyTorch's cache, until the interpreter exits. Any thread
/// may then take the GIL, so no binding may hold the GIL while it waits for one that allocates.
void empty_cache_when_out_of_memory();

template <class Call>
auto without_gil(const Call& call) {
  const nb::gil_scoped_release released;
  return call();
}

}  // namespace tokenferry::python
