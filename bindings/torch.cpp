#include "torch.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "core/check.hpp"
#include "device/backend.hpp"
#include "device/cpu/block_cache.hpp"
#include "dlpack_abi.hpp"

namespace tokenferry::python {
namespace {

/// Looked up once, and never released: PyTorch outlives every call.
struct Torch {
  const dlpack::ExchangeApi* api;
  nb::handle tensor_type;
  nb::handle empty_strided;
  nb::handle module;
};

const Torch& torch() {
  // Not a guarded static: an import may release the GIL, and a second thread would then block on
  // the guard while it holds the GIL.
  static Torch found{};
  if (found.api != nullptr) return found;
  const auto module = nb::module_::import_("torch");
  const auto keep = [&](const char* name) { return nb::object(module.attr(name)).release(); };
  const nb::object capsule = module.attr("Tensor").attr("__dlpack_c_exchange_api__");
  const auto* api = static_cast<const dlpack::ExchangeApi*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api == nullptr) throw nb::python_error();
  if (api->version.major != 1) {
    throw Error(
        concat("this PyTorch speaks DLPack ", api->version.major, ", and tokenferry DLPack 1"));
  }
  found = {api, keep("Tensor"), keep("empty_strided"), module.inc_ref()};
  return found;
}

/// A function of PyTorch's stable C interface that reads one property of a tensor.
template <class Value>
auto stable_getter(const char* name) {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  if (function == nullptr) throw Error(concat("this PyTorch lacks ", name));
  return reinterpret_cast<std::int32_t (*)(const void* tensor, Value* value)>(function);
}

/// Hands memory to PyTorch, which releases it with the tensor.
nb::object adopt(Tensor tensor) {
  struct Loan {
    Tensor tensor;
    dlpack::ManagedTensor managed{};
  };
  auto* loan = new Loan{std::move(tensor)};
  Tensor& held = loan->tensor;
  loan->managed = {
      .version = {1, 3},
      .context = loan,
      .release = [](dlpack::ManagedTensor* self) { delete static_cast<Loan*>(self->context); },
      .flags = 0,
      .tensor = {held.data, held.device.kind == DeviceKind::cpu ? dlpack::kCpu : dlpack::kCuda,
                 held.device.index, held.dims, held.dtype.code, held.dtype.bits, 1,
                 held.shape.data(), held.strides.data(), 0}};
  void* object = nullptr;
  if (torch().api->adopt(&loan->managed, &object) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

class TorchAllocator {
 public:
  explicit TorchAllocator(nb::handle like)
      : on_cpu_(view_of("ExpertGroup", "a tensor", like).device.kind == DeviceKind::cpu),
        device_(share(nb::object(like.attr("device")))) {}

  Tensor operator()(const std::vector<std::int64_t>& shape, DType dtype) {
    Tensor tensor{TensorView::contiguous(nullptr, dtype, shape), nullptr};
    const std::int64_t bytes = tensor.elements() * dtype.bytes();
    // PyTorch reuses memory on a GPU, but not large blocks on the CPU.
    if (on_cpu_ && bytes >= device::BlockCache::kSmallest) {
      tensor.owner = cache_.allocate(bytes);
      tensor.data = tensor.owner.get();
    }
    const nb::gil_scoped_acquire gil;
    const nb::object object = tensor.owner ? adopt(std::move(tensor)) : empty(tensor);
    return {view_of("ExpertGroup", "a result", object), share(object)};
  }

 private:
  /// `torch.empty` takes half as long again, and a small round trip makes five results.
  [[nodiscard]] nb::object empty(const TensorView& like) {
    const auto tuple_of = [&](const auto& numbers) {
      nb::list items;
      for (int dim = 0; dim < like.dims; ++dim) items.append(numbers[dim]);
      return nb::tuple(items);
    };
    auto& type = types_[{like.dtype.code, like.dtype.bits}];
    if (!type) type = nb::object(torch().module.attr(to_string(like.dtype).c_str())).release();
    return torch().empty_strided(tuple_of(like.shape), tuple_of(like.strides),
                                 nb::arg("dtype") = type,
                                 nb::arg("device") = nb::handle(device_.get()));
  }

  bool on_cpu_;
  std::shared_ptr<PyObject> device_;
  std::map<std::pair<int, int>, nb::handle> types_;  // Guarded by the GIL. PyTorch's never die.
  device::BlockCache cache_;
};

/// A thread that asks a finalizing interpreter for the GIL never returns. So exit waits for the
/// threads that are in `empty_cache`, and turns later ones away.
struct ExitGuard {
  std::shared_mutex mutex;
  bool exiting = false;
};

void empty_cache(ExitGuard& guard) {
  const std::shared_lock lock(guard.mutex);
  if (guard.exiting) return;
  const nb::gil_scoped_acquire gil;
  try {
    torch().module.attr("cuda").attr("empty_cache")();
  } catch (nb::python_error& error) {  // The caller goes on to report the lack of memory.
    error.discard_as_unraisable("torch.cuda.empty_cache");
  }
}

}  // namespace

TensorView view_of(const char* operation, const char* name, nb::handle tensor) {
  if (!nb::isinstance(tensor, torch().tensor_type)) {
    refuse(operation, name, " must be a tensor, got ", nb::inst_name(tensor).c_str());
  }
  dlpack::Tensor seen{};
  const bool viewed = torch().api->view(tensor.ptr(), &seen) == 0;
  if (!viewed) PyErr_Clear();
  const bool on_host = seen.device_type == dlpack::kCpu || seen.device_type == dlpack::kCudaHost;
  if (!viewed || (!on_host && seen.device_type != dlpack::kCuda)) {
    const auto found = nb::str("{0.layout} {0.dtype} on {0.device}").format(tensor);
    refuse(operation, name, " must be a plain, dense tensor on the CPU or CUDA, got a ",
           found.c_str());
  }
  if (seen.dims > TensorView::kMaxDims) {
    refuse(operation, name, " must have at most ", TensorView::kMaxDims, " dimensions, got ",
           seen.dims);
  }
  TensorView view{static_cast<std::byte*>(seen.data) + seen.byte_offset,
                  {seen.code, static_cast<std::uint8_t>(seen.bits * seen.lanes)},
                  on_host ? Device{} : Device{DeviceKind::cuda, seen.device_index},
                  seen.dims};
  std::copy_n(seen.shape, seen.dims, view.shape.begin());
  std::copy_n(seen.strides, seen.dims, view.strides.begin());
  return view;
}

StorageWatch::StorageWatch(nb::handle tensor)
    : implementation_(PyLong_AsVoidPtr(nb::object(tensor.attr("_cdata")).ptr())),
      first_(memory()) {}

StorageWatch::Memory StorageWatch::memory() const {
  static const auto get_address = stable_getter<void*>("aoti_torch_get_data_ptr");
  static const auto get_size = stable_getter<std::int64_t>("aoti_torch_get_storage_size");
  // These take an at::Tensor*, and an at::Tensor is just a pointer to its implementation.
  const void* tensor = static_cast<const void*>(&implementation_);
  Memory memory{};
  get_address(tensor, &memory.first);
  get_size(tensor, &memory.second);
  return memory;
}

Stream current_stream(Device device) {
  Stream stream;
  if (device.kind == DeviceKind::cuda &&
      torch().api->current_stream(dlpack::kCuda, device.index, &stream.handle) != 0) {
    throw nb::python_error();
  }
  return stream;
}

Allocator torch_allocator(nb::handle like) { return TorchAllocator(like); }

nb::object object_of(const Tensor& tensor) {
  if (!tensor.owner) return nb::none();
  return nb::borrow(static_cast<PyObject*>(tensor.owner.get()));
}

nb::object tensor_over(const TensorView& view) { return adopt({view, nullptr}); }

std::shared_ptr<PyObject> share(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) {
            const nb::gil_scoped_acquire gil;
            Py_DECREF(held);
          }};
}

void empty_cache_when_out_of_memory() {
  const auto guard = std::make_shared<ExitGuard>();
  device::on_out_of_memory([guard] { empty_cache(*guard); });
  nb::module_::import_("atexit").attr("register")(nb::cpp_function([guard] {
    const nb::gil_scoped_release released;
    const std::scoped_lock lock(guard->mutex);
    guard->exiting = true;
  }));
}

}  // namespace tokenferry::python
