#include "device/backend.hpp"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <fstream>
#include <mutex>
#include <utility>

#include "core/check.hpp"
#include "device/cuda/context.hpp"

namespace tokenferry::device {
namespace {

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }
cudaEvent_t native(const Event& event) { return static_cast<cudaEvent_t>(event.get()); }

/// A context's scope for queries, allocations and releases. By default a graph capture on any
/// thread forbids those on all, and is spoilt by one.
class RelaxedScope {
 public:
  explicit RelaxedScope(CUcontext context) : scope_(context) {
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }
  RelaxedScope(const RelaxedScope&) = delete;
  RelaxedScope& operator=(const RelaxedScope&) = delete;
  ~RelaxedScope() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  ContextScope scope_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

std::string pci_address(int index) {
  std::array<char, 32> text{};
  check_cuda(cudaDeviceGetPCIBusId(text.data(), text.size(), index), "cudaDeviceGetPCIBusId");
  std::string address = text.data();
  std::ranges::transform(address, address.begin(), [](unsigned char c) { return std::tolower(c); });
  return address;
}

int numa_node_of(int index) {
  int node = -1;
  std::ifstream file("/sys/bus/pci/devices/" + pci_address(index) + "/numa_node");
  return file >> node ? node : -1;
}

class CudaBackend final : public Backend, private PeerMemory {
 public:
  explicit CudaBackend(int index)
      : index_(index), numa_node_(numa_node_of(index)), context_(primary_context(index)) {}

  [[nodiscard]] Device device() const override { return {DeviceKind::cuda, index_}; }
  [[nodiscard]] int numa_node() const override { return numa_node_; }
  PeerMemory* peer_memory() override { return this; }
  [[nodiscard]] bool queues() const override { return true; }

  Memory allocate(std::int64_t bytes) override {
    const RelaxedScope scope(context_);
    void* data = nullptr;
    cudaError_t status = cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      release_cached_memory();
      status = cudaMalloc(&data, bytes);
    }
    check_cuda(status, concat("cudaMalloc of ", bytes, " bytes").c_str());
    return own(static_cast<std::byte*>(data), cudaFree);
  }

  Memory allocate_pinned(std::int64_t bytes) override {
    const RelaxedScope scope(context_);
    void* data = nullptr;
    check_cuda(cudaHostAlloc(&data, bytes, cudaHostAllocMapped), "cudaHostAlloc");
    return own(static_cast<std::byte*>(data), cudaFreeHost);
  }

  Memory pin(std::byte* host, std::int64_t bytes) override {
    const RelaxedScope scope(context_);
    check_cuda(cudaHostRegister(host, bytes, cudaHostRegisterMapped | cudaHostRegisterPortable),
               concat("cudaHostRegister of ", bytes, " bytes").c_str());
    Memory registered = own(host, cudaHostUnregister);
    void* address = nullptr;
    check_cuda(cudaHostGetDevicePointer(&address, host, 0), "cudaHostGetDevicePointer");
    return {std::move(registered), static_cast<std::byte*>(address)};
  }

  OwnedStream make_stream() override {
    const ContextScope scope(context_);
    // Its kernels are small, and the link idles while one waits behind the model's.
    int lowest = 0;
    int highest = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "the stream priority range");
    cudaStream_t stream = nullptr;
    check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
               "cudaStreamCreateWithPriority");
    return own(stream, cudaStreamDestroy);
  }

  Event make_event() override {
    const ContextScope scope(context_);
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreate");
    return own(event, cudaEventDestroy);
  }

  void record(const Event& event, Stream stream) override {
    const ContextScope scope(context_);
    check_cuda(cudaEventRecord(native(event), native(stream)), "cudaEventRecord");
  }

  void wait(Stream stream, const Event& event) override {
    const ContextScope scope(context_);
    check_cuda(cudaStreamWaitEvent(native(stream), native(event)), "cudaStreamWaitEvent");
  }

  bool passed(const Event& event) override {
    const RelaxedScope scope(context_);
    const cudaError_t status = cudaEventQuery(native(event));
    if (status == cudaErrorNotReady) return false;
    check_cuda(status, "work on the GPU");
    return true;
  }

  Event stamp(Stream stream) override {
    const ContextScope scope(context_);
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreate(&event), "cudaEventCreate");
    Event owned = own(event, cudaEventDestroy);
    record(owned, stream);
    return owned;
  }

  Seconds between(const Event& first, const Event& second) override {
    const RelaxedScope scope(context_);
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, native(first), native(second)),
               "cudaEventElapsedTime");
    return std::chrono::duration<double, std::milli>(milliseconds);
  }

  void copy(std::span<const Copy> copies, Stream stream) override {
    const ContextScope scope(context_);
    // A call for each piece fills the link only when the pieces are few and large.
    if (copies.size() <= 2) {
      for (const auto& one : copies) {
        check_cuda(cudaMemcpyAsync(one.to, one.from, one.bytes, cudaMemcpyDefault, native(stream)),
                   "cudaMemcpyAsync");
      }
      return;
    }
    std::vector<void*> to;
    std::vector<const void*> from;
    std::vector<std::size_t> bytes;
    for (const auto& one : copies) {
      to.push_back(one.to);
      from.push_back(one.from);
      bytes.push_back(one.bytes);
    }
    cudaMemcpyAttributes attributes{};
    attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    attributes.flags = cudaMemcpyFlagPreferOverlapWithCompute;
    std::size_t first = 0;
    check_cuda(cudaMemcpyBatchAsync(to.data(), from.data(), bytes.data(), copies.size(),
                                    &attributes, &first, 1, native(stream)),
               "cudaMemcpyBatchAsync");
  }

  void signal(std::uint32_t* flag, std::uint32_t value, Stream stream) override {
    const ContextScope scope(context_);
    write_word(native(stream), flag, value);
  }

  void await(const std::uint32_t* flag, std::uint32_t value, Stream stream) override {
    const ContextScope scope(context_);
    wait_for_word(native(stream), flag, value);
  }

  std::uint64_t capture(Stream stream) override {
    const ContextScope scope(context_);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    check_cuda(cudaStreamGetCaptureInfo(native(stream), &status, &id), "cudaStreamGetCaptureInfo");
    return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
  }

  void finish_all() override {
    const RelaxedScope scope(context_);
    check_cuda(cudaDeviceSynchronize(), "work on the GPU");
  }

 private:
  IpcHandle share(const Memory& memory) override {
    const RelaxedScope scope(context_);
    cudaIpcMemHandle_t handle{};
    check_cuda(cudaIpcGetMemHandle(&handle, memory.get()), "cudaIpcGetMemHandle");
    return std::bit_cast<IpcHandle>(handle);
  }

  Memory open(const IpcHandle& handle) override {
    const RelaxedScope scope(context_);
    void* data = nullptr;
    check_cuda(cudaIpcOpenMemHandle(&data, std::bit_cast<cudaIpcMemHandle_t>(handle),
                                    cudaIpcMemLazyEnablePeerAccess),
               "cudaIpcOpenMemHandle");
    return own(static_cast<std::byte*>(data), cudaIpcCloseMemHandle);
  }

  void reach(Device other) override {
    const RelaxedScope scope(context_);
    const cudaError_t status = cudaDeviceEnablePeerAccess(other.index, 0);
    cudaGetLastError();
    if (status != cudaErrorPeerAccessAlreadyEnabled) check_cuda(status, "enabling peer access");
  }

  /// The owner of every CUDA handle. Releasing fails only as the process exits or the GPU is lost.
  template <class Resource, class Release>
  std::shared_ptr<Resource> own(Resource* resource, Release release) const {
    return {resource, [context = context_, release](Resource* owned) {
              const RelaxedScope scope(context);
              release(owned);
            }};
  }

  int index_;
  int numa_node_;
  CUcontext context_;
};

GpuInfo describe(int index, int count) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  GpuInfo gpu{properties.name,
              pci_address(index),
              properties.major,
              properties.minor,
              numa_node_of(index),
              static_cast<std::int64_t>(properties.totalGlobalMem),
              {}};
  for (int other = 0; other < count; ++other) {
    int reachable = 0;
    if (other == index) continue;
    check_cuda(cudaDeviceCanAccessPeer(&reachable, index, other), "cudaDeviceCanAccessPeer");
    if (reachable != 0) gpu.peers.push_back(other);
  }
  return gpu;
}

}  // namespace

std::shared_ptr<Backend> open_cuda(int index) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    throw InvalidArgument(concat("cannot use cuda:", index, ": ", cudaGetErrorString(status)));
  }
  if (index < 0 || index >= count) {
    throw InvalidArgument(
        concat("cannot use cuda:", index, ": this process sees ", count, " GPUs"));
  }
  return std::make_shared<CudaBackend>(index);
}

CudaInfo cuda_info() {
  CudaInfo info;
  info.runtime_version = CUDART_VERSION;
  cudaDriverGetVersion(&info.driver_version);
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    info.problem = info.driver_version == 0 ? "no NVIDIA driver" : cudaGetErrorString(status);
    return info;
  }
  for (int index = 0; index < count; ++index) info.gpus.push_back(describe(index, count));
  return info;
}

void push_range(const char* name) {
  // NVTX would set itself up in its first call, which races with other threads' first calls.
  static std::once_flag once;
  std::call_once(once, nvtxInitialize, nullptr);
  nvtxRangePushA(name);
}
void pop_range() { nvtxRangePop(); }

}  // namespace tokenferry::device
