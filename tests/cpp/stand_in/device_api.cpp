// CUDA's calls for devices, contexts and kernels, the driver's, and those that nvcc's code makes.
#include <cuda.h>

#include <atomic>
#include <cstdio>

#include "stand_in/call.hpp"

using namespace tokenferry::stand_in;

namespace {

// A context's handle is the address of its GPU's byte.
std::array<char, kDevices> context_handles;

CUresult as_driver(cudaError_t status) { return static_cast<CUresult>(status); }

CUresult get_device(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult retain_context(CUcontext* context, CUdevice device) {
  *context = reinterpret_cast<CUcontext>(&context_handles.at(device));
  return CUDA_SUCCESS;
}

CUresult push_context(CUcontext context) {
  contexts.push_back(static_cast<int>(reinterpret_cast<char*>(context) - context_handles.data()));
  return CUDA_SUCCESS;
}

CUresult pop_context(CUcontext* context) {
  return as_driver(serve([&](Call&) {
    retain_context(context, Call::gpu());
    contexts.pop_back();
  }));
}

/// Queues `step`, which gets the word at `address`.
template <class Step>
CUresult on_word(CUstream stream, CUdeviceptr address, unsigned flags, Step step) {
  return as_driver(serve([&](Call& call) {
    require(flags == 0 && address % 4 == 0, "unknown flags, or a misaligned word");
    const auto word = [&memory = call.machine.memory, address, gpu = Call::gpu()] {
      const Region& region = memory.reach(address, 4, gpu);
      return reinterpret_cast<std::uint32_t*>(region.data + (address - region.address));
    };
    word();
    call.machine.enqueue(call.queue(stream), [=] { return step(std::atomic_ref(*word())); });
  }));
}

CUresult write_value(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  return on_word(stream, address, flags, [value](auto word) {
    word.store(value);
    return Progress::done;
  });
}

CUresult wait_value(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  return on_word(stream, address, flags, [value](auto word) {
    return static_cast<std::int32_t>(word.load() - value) >= 0 ? Progress::done : Progress::blocked;
  });
}

Kernel& registered(Call& call, const void* function) {
  require(call.machine.kernels.contains(function), "no such kernel");
  return call.machine.kernels.at(function);
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-*-name,readability-identifier-naming)
extern "C" {

const char* cudaGetErrorString(cudaError_t status) {
  if (status == cudaErrorMemoryAllocation) return "out of memory";
  if (status == cudaErrorLaunchFailure) return "unspecified launch failure";
  return "an error of the CUDA stand-in";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return serve([&](Call& call) {
    *properties = {};
    std::snprintf(properties->name, sizeof properties->name, "CUDA stand-in");
    properties->major = 9;
    properties->totalGlobalMem = call.machine.gpus.at(device).memory_limit;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  return serve([&](Call&) {
    require(attribute == cudaDevAttrMultiProcessorCount, "unknown attribute");
    *value = kMultiprocessors;
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  std::snprintf(text, length, "FFFF:%02X:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return serve([&](Call& call) {
    *can = static_cast<int>(device != peer && call.machine.gpus.at(device).peer_access);
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  return serve([&](Call& call) {
    call.refuse_beside_captures();
    require(peer != Call::gpu(), "a GPU is not its own peer");
    if (!call.state().peer_access) throw Refusal(cudaErrorPeerAccessUnsupported);
    if (!call.machine.memory.peers.emplace(Call::gpu(), peer).second)
      throw Refusal(cudaErrorPeerAccessAlreadyEnabled);
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*status*/) {
  return serve([&](Call&) {
    const std::map<std::string, void*> functions{
        {"cuDeviceGet", reinterpret_cast<void*>(get_device)},
        {"cuDevicePrimaryCtxRetain", reinterpret_cast<void*>(retain_context)},
        {"cuCtxPushCurrent", reinterpret_cast<void*>(push_context)},
        {"cuCtxPopCurrent", reinterpret_cast<void*>(pop_context)},
        {"cuStreamWriteValue32", reinterpret_cast<void*>(write_value)},
        {"cuStreamWaitValue32", reinterpret_cast<void*>(wait_value)}};
    if (!functions.contains(symbol)) throw Fault(tokenferry::concat("unknown call: ", symbol));
    *function = functions.at(symbol);
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  return serve([&](Call& call) {
    Kernel& kernel = registered(call, function);
    if (!kernel.program) kernel.program = parse_kernel(kernel.module, kernel.mangled);
    kernel.loaded_on.insert(Call::gpu());
    *attributes = {};
  });
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return serve([&](Call& call) {
    Kernel& kernel = registered(call, function);
    if (!kernel.program || !kernel.loaded_on.contains(Call::gpu())) {
      throw Fault(kernel.name() + " is not loaded, and loading it may wait for the whole GPU");
    }
    const Program& program = *kernel.program;
    require(grid.y * grid.z * block.y * block.z == 1, "only one dimension is known");
    require(grid.x > 0 && block.x > 0 && std::cmp_less_equal(block.x, program.most_threads),
            "an empty grid, or too many threads");
    require(program.shared_bytes + shared_bytes <= 48 << 10, "too much shared memory");
    const auto* parameter = static_cast<const std::byte*>(arguments[0]);
    call.machine.enqueue(
        call.queue(stream),
        call.machine.launch(kernel, {&program,
                                     &call.machine.memory,
                                     Call::gpu(),
                                     grid.x,
                                     block.x,
                                     shared_bytes,
                                     {parameter, parameter + program.parameter_bytes}}));
  });
}

// The image holds the module's PTX as text, since the tests' .cu files are not compressed.
void** __cudaRegisterFatBinary(void* wrapper) {
  const char* image = static_cast<const char**>(wrapper)[1];
  std::uint64_t bytes = 0;
  std::memcpy(&bytes, image + 8, sizeof bytes);
  const std::size_t start = std::string_view(image, bytes).find(".version");
  return reinterpret_cast<void**>(const_cast<char*>(start < bytes ? image + start : ""));
}

void __cudaRegisterFunction(void** module, const char* function, char* /*device_function*/,
                            const char* name, int /*limit*/, void* /*thread*/, void* /*block*/,
                            void* /*threads*/, void* /*blocks*/, int* /*warp*/) {
  Machine::get().kernels[function] = {reinterpret_cast<const char*>(module), name};
}

void __cudaRegisterVar() {}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
char __cudaInitModule() { return 1; }

// nvcc's stubs for `<<<...>>>` name these. All launches go through `cudaLaunchKernel` instead.
cudaError_t __cudaLaunchKernel() {
  return serve([](Call&) { throw Fault("unknown call"); });
}
cudaError_t __cudaPopCallConfiguration() { return __cudaLaunchKernel(); }
cudaError_t __cudaGetKernel() { return __cudaLaunchKernel(); }

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-*-name,readability-identifier-naming)
