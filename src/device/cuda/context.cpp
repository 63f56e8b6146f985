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
  decltype(cuStreamWriteValue32)* write =
      driver_function<decltype(cuStreamWriteValue32)>("cuStreamWriteValue32");
  decltype(cuStreamWaitValue32)* wait =
      driver_function<decltype(cuStreamWaitValue32)>("cuStreamWaitValue32");
};

/// Throws only on first use, which is in `primary_context`.
const Driver& driver() {
  static const Driver functions;
  return functions;
}

void check_driver(CUresult status, const char* call) {
  if (status != CUDA_SUCCESS)
    throw Error(concat(call, ": driver error ", static_cast<int>(status)));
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
  check_driver(status, concat("cannot open cuda:", index).c_str());
  return context;
}

// NOLINTNEXTLINE(readability-non-const-parameter): the stream writes it.
void write_word(cudaStream_t stream, std::uint32_t* word, std::uint32_t value) {
  check_driver(driver().write(stream, reinterpret_cast<CUdeviceptr>(word), value,
                              CU_STREAM_WRITE_VALUE_DEFAULT),
               "cuStreamWriteValue32");
}

void wait_for_word(cudaStream_t stream, const std::uint32_t* word, std::uint32_t value) {
  check_driver(
      driver().wait(stream, reinterpret_cast<CUdeviceptr>(word), value, CU_STREAM_WAIT_VALUE_GEQ),
      "cuStreamWaitValue32");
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
