// CUDA's calls that allocate, pin, share and copy memory.
#include <unistd.h>

#include <algorithm>

#include "stand_in/call.hpp"

using namespace tokenferry::stand_in;

namespace {

// NOLINTNEXTLINE(performance-no-int-to-ptr)
void* address_of(const Region& region) { return reinterpret_cast<void*>(region.address); }

Memory& allocating(Call& call) {
  ++call.state().counts.allocations;
  call.refuse_beside_captures();
  return call.machine.memory;
}

Region& whole(Memory& memory, const void* address, Region::Kind kind) {
  Region* region = memory.find(address);
  if (region == nullptr || region->kind != kind || address_of(*region) != address) {
    throw Fault("this is not the start of such an allocation");
  }
  return *region;
}

cudaError_t free_after_all_work(void* address, Region::Kind kind) {
  return serve([&](Call& call) {
    const Region& region = whole(allocating(call), address, kind);
    ++call.state().counts.host_waits;
    call.machine.finish_gpu(call.lock, Call::gpu());
    call.machine.memory.remove(region);
  });
}

struct Copy {
  void* to;
  const void* from;
  std::size_t bytes;
};

void queue_copies(Call& call, std::vector<Copy> copies, cudaStream_t stream) {
  Memory& memory = call.machine.memory;
  const auto queue = call.queue(stream);
  if (--call.state().copies_to_failure == 0) throw Refusal(cudaErrorUnknown);
  std::ranges::shuffle(copies, call.machine.random());
  for (const Copy& one : copies) {
    memory.locate(one.to, one.bytes);
    memory.locate(one.from, one.bytes);
    const bool pageable = memory.find(one.to) == nullptr || memory.find(one.from) == nullptr;
    require(!pageable || !queue->capture, "a copy of pageable memory is captured");
    ++call.state().counts.copies;
    call.machine.enqueue(
        queue, once([&memory, one, pageable] {
          require(pageable || (memory.find(one.to) != nullptr && memory.find(one.from) != nullptr),
                  "memory was released before its copy ran");
          std::memcpy(memory.locate(one.to, one.bytes), memory.locate(one.from, one.bytes),
                      one.bytes);
        }));
    if (!pageable) continue;
    ++call.state().counts.pageable_copies;
    ++call.state().counts.host_waits;
    call.machine.finish(call.lock, Machine::end(queue));
  }
}

}  // namespace

// NOLINTBEGIN(readability-*-name)
extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return serve([&](Call& call) {
    Memory& memory = allocating(call);
    const std::int64_t total = memory.allocated(Call::gpu()) + static_cast<std::int64_t>(bytes);
    if (total > call.state().memory_limit) throw Refusal(cudaErrorMemoryAllocation);
    call.state().counts.most_memory = std::max(call.state().counts.most_memory, total);
    *address = address_of(memory.allocate_device(Call::gpu(), bytes));
  });
}

cudaError_t cudaFree(void* address) { return free_after_all_work(address, Region::device); }

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  return serve(
      [&](Call& call) { *address = allocating(call).allocate_host(Region::pinned, bytes).data; });
}

cudaError_t cudaFreeHost(void* address) { return free_after_all_work(address, Region::pinned); }

cudaError_t cudaHostRegister(void* host, size_t bytes, unsigned flags) {
  return serve([&](Call& call) {
    require((flags & cudaHostRegisterMapped) != 0, "only mapped memory is known");
    require(allocating(call).register_host(host, bytes) != nullptr, "it is registered already");
  });
}

cudaError_t cudaHostGetDevicePointer(void** address, void* host, unsigned /*flags*/) {
  return serve([&](Call& call) {
    Call::gpu();
    const Region* region = call.machine.memory.registered(host);
    if (region == nullptr) throw Fault("it is not registered");
    *address = static_cast<std::byte*>(address_of(*region)) +
               (static_cast<std::byte*>(host) - region->data);
  });
}

cudaError_t cudaHostUnregister(void* host) {
  return serve([&](Call& call) {
    const Region* region = allocating(call).registered(host);
    if (region == nullptr || region->data != host) throw Fault("it is not registered");
    call.machine.memory.remove(*region);
  });
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  return serve([&](Call& call) {
    Call::gpu();
    const Region& region = whole(call.machine.memory, address, Region::device);
    const Memory::Handle named{getpid(), region.file, region.gpu, region.bytes};
    *handle = {};
    std::memcpy(handle, &named, sizeof named);
  });
}

cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  return serve([&](Call& call) {
    Memory::Handle named{};
    std::memcpy(&named, &handle, sizeof named);
    require(named.process != getpid(), "a handle is opened by the process that made it");
    if (named.gpu != Call::gpu() && !call.state().peer_access)
      throw Refusal(cudaErrorPeerAccessUnsupported);
    const Region* region = allocating(call).import(Call::gpu(), named);
    if (region == nullptr) throw Refusal(cudaErrorInvalidResourceHandle);
    *address = address_of(*region);
  });
}

cudaError_t cudaIpcCloseMemHandle(void* address) {
  return serve([&](Call& call) {
    call.machine.memory.remove(whole(allocating(call), address, Region::imported));
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return serve([&](Call& call) {
    require(kind == cudaMemcpyDefault, "only cudaMemcpyDefault is known");
    queue_copies(call, {{to, from, bytes}}, stream);
  });
}

cudaError_t cudaMemcpyBatchAsync(void* const* to, const void* const* from, const size_t* bytes,
                                 size_t count, cudaMemcpyAttributes* attributes, size_t* /*first*/,
                                 size_t kinds, cudaStream_t stream) {
  return serve([&](Call& call) {
    require(stream != nullptr, "a batch of copies cannot use the default stream");
    require(!call.queue(stream)->capture, "a batch of copies cannot be captured");
    require(kinds == 1 && attributes->srcAccessOrder == cudaMemcpySrcAccessOrderStream,
            "unknown attributes");
    std::vector<Copy> copies(count);
    for (std::size_t i = 0; i < count; ++i) copies[i] = {to[i], from[i], bytes[i]};
    queue_copies(call, std::move(copies), stream);
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return serve([&](Call& call) {
    call.machine.enqueue(call.queue(stream), once([=, &memory = call.machine.memory] {
                           require(memory.find(to) != nullptr, "a memset outside any allocation");
                           std::memset(memory.locate(to, bytes), value, bytes);
                         }));
  });
}

}  // extern "C"
// NOLINTEND(readability-*-name)
