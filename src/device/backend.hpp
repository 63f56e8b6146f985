#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/deadline.hpp"
#include "tokenferry/tensor.hpp"

// The hardware seam. On the CPU a stream does its work at once and an event has always passed, so
// the logic above this header is the same for every device.
namespace tokenferry::device {

/// Memory that is released with its last owner.
using Memory = std::shared_ptr<std::byte>;
using Event = std::shared_ptr<void>;
using OwnedStream = std::shared_ptr<void>;

struct Copy {
  void* to;
  const void* from;
  std::int64_t bytes;
};

/// Names device memory to another process.
using IpcHandle = std::array<std::byte, 64>;

/// What a device whose memory is not the host's adds to a back end.
class PeerMemory {
 public:
  virtual ~PeerMemory() = default;

  /// `memory` is a whole result of `Backend::allocate`.
  virtual IpcHandle share(const Memory& memory) = 0;
  /// Throws where this device cannot reach the other one.
  virtual Memory open(const IpcHandle& handle) = 0;
  /// Opens all memory of another device of this process. Throws likewise.
  virtual void reach(Device other) = 0;
};

/// One device. Any thread may call it, and what it hands out may outlive it.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual Device device() const = 0;
  /// The NUMA node next to the device, or -1 for the caller's.
  [[nodiscard]] virtual int numa_node() const = 0;
  /// Null where the device's memory is the host's.
  virtual PeerMemory* peer_memory() = 0;

  /// Allocating and releasing spoil no other thread's capture. Releasing may wait for the device.
  virtual Memory allocate(std::int64_t bytes) = 0;
  /// Host memory that kernels reach at the same address.
  virtual Memory allocate_pinned(std::int64_t bytes) = 0;
  /// Lets the device reach host memory, at the address returned. One copy may not span two pins.
  virtual Memory pin(std::byte* host, std::int64_t bytes) = 0;

  /// A stream that runs beside all others.
  virtual OwnedStream make_stream() = 0;
  virtual Event make_event() = 0;
  virtual void record(const Event& event, Stream stream) = 0;
  virtual void wait(Stream stream, const Event& event) = 0;
  /// True too for an event that was never recorded. Throws what went wrong on the device.
  virtual bool passed(const Event& event) = 0;
  /// Records an event that keeps the time at which it passes.
  virtual Event stamp(Stream stream) = 0;
  /// The time from one stamp to another, which may be negative. Both have passed.
  virtual Seconds between(const Event& first, const Event& second) = 0;
  /// The copies run in any order. More than one need a stream from `make_stream`.
  virtual void copy(std::span<const Copy> copies, Stream stream) = 0;

  // A flag is a word of pinned or device memory that counts up, and wraps. Neither call holds an
  // SM.
  /// Sets the flag once all that is queued before has become visible to other devices.
  virtual void signal(std::uint32_t* flag, std::uint32_t value, Stream stream) = 0;
  /// Holds the stream, with no deadline, until the flag has reached `value`. On the CPU it has.
  virtual void await(const std::uint32_t* flag, std::uint32_t value, Stream stream) = 0;

  /// Numbers the graph that the stream is being captured into; 0 if there is none.
  virtual std::uint64_t capture(Stream stream) = 0;
  /// Waits for all streams, with no deadline. Only this sees the replays of a graph.
  virtual void finish_all() = 0;

  /// Whether a stream's work runs later, beside the host, and not before the call returns.
  [[nodiscard]] virtual bool queues() const { return false; }
  /// Whether the host can read and write what `allocate` returns.
  bool shares_host_memory() { return peer_memory() == nullptr; }

  void copy_one(Copy one, Stream stream) { copy({&one, 1}, stream); }

  /// Blocks the host until `event` has passed.
  void finish(const Event& event, Seconds timeout);
  /// The same for all that is queued on `stream`.
  void finish(Stream stream, Seconds timeout);
};

struct GpuInfo {
  std::string name;
  std::string pci_address;
  int major = 0;
  int minor = 0;
  int numa_node = -1;
  std::int64_t memory_bytes = 0;
  std::vector<int> peers;  ///< The GPUs whose memory this one can map.
};

struct CudaInfo {
  int runtime_version = 0;  ///< 0 in a build without CUDA.
  int driver_version = 0;
  std::string problem;  ///< Why there are no GPUs.
  std::vector<GpuInfo> gpus;
};

std::shared_ptr<Backend> open_backend(Device device);
std::shared_ptr<Backend> open_cpu();
std::shared_ptr<Backend> open_cuda(int index);
CudaInfo cuda_info();

/// Sets what a GPU that is out of memory calls, from any thread, before it tries once more: a
/// framework's caching allocator may hold all that is free.
void on_out_of_memory(std::function<void()> release);
void release_cached_memory();

// A range of this thread, for NVIDIA's profilers. They need no GPU, but a build with CUDA.
void push_range(const char* name);
void pop_range();

}  // namespace tokenferry::device
