#include "device/cuda/context.hpp"

#include "core/check.hpp"

namespace tokenferry::device {
namespace {

// Not the toolkit's own version, which an older driver of the same major release would refuse.
constexpr unsigned kInterfaceVersion = 13000;

template <class Function>
Function* driver_function(const char* name) {
  void* address = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &address, kInterfaceVersion, cudaEnableDefault),
             name);
  if (address == nullptr) throw Error(concat("the CUDA driver has no ", name));
  return reinterpret_cast<Function*>(address);
}

// Found through the runtime, so that the library loads on hosts without libcuda.
struct Driver {
  decltype(cuDeviceGet)* device = driver_function<decltype(cuDeviceGet)>("cuDeviceGet");
  decltype(cuDevicePrimaryCtxRetain)* retain =
      driver_function<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
  decltype(cuCtxPushCurrent)* push =
      driver_function<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent");
  decltype(cuCtxPopCurrent)* pop = driver_function<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent");
};

/// Throws only on first use, which is in `primary_context`.
const Driver& driver() {
  static const Driver functions;
  return functions;
}

}  // namespace

void check_cuda(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  throw Error(concat(call, ": ", cudaGetErrorString(status)));
}

CUcontext primary_context(int index) {
  CUdevice device = 0;
  CUcontext context = nullptr;
  CUresult status = driver().device(&device, index);
  if (status == CUDA_SUCCESS) status = driver().retain(&context, device);
  if (status != CUDA_SUCCESS) {
    throw Error(concat("cannot open cuda:", index, ": driver error ", static_cast<int>(status)));
  }
  return context;
}

// NOLINTBEGIN(bugprone-exception-escape): whoever has a context has loaded the driver.
ContextScope::ContextScope(CUcontext context) noexcept
    : entered_(driver().push(context) == CUDA_SUCCESS) {}

ContextScope::~ContextScope() {
  CUcontext left = nullptr;
  if (entered_) driver().pop(&left);
}
// NOLINTEND(bugprone-exception-escape)

}  // namespace tokenferry::device
