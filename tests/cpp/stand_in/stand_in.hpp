#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tokenferry/tensor.hpp"

// The tests link against a stand-in for the CUDA runtime and driver, which executes the PTX of
// the real kernels. This header is the side of it that an application, such as PyTorch, would
// play. A test that uses it has "Gpu" in its name, and is left out of a build without nvcc.
//
// Queued work runs late: when the host waits for it, when something that runs waits for a word of
// memory, or after a while. So a missing wait gives wrong data. New memory holds rubbish.
namespace tokenferry::stand_in {

constexpr int kDevices = 8;
constexpr int kMultiprocessors = 4;

/// Memory that the test and all GPUs reach. Kernels may not touch other memory of the host's,
/// unless it is pinned, and the host cannot touch what `cudaMalloc` returns.
void* allocate_managed(std::size_t bytes);
void free_managed(void* data) noexcept;

/// Copies between any two kinds of memory, at once.
void copy_now(void* to, const void* from, std::size_t bytes);

template <class Item>
struct ManagedAllocator {
  using value_type = Item;
  ManagedAllocator() = default;
  template <class Other>
  ManagedAllocator(const ManagedAllocator<Other>& /*other*/) {}  // NOLINT(*-explicit-*)
  Item* allocate(std::size_t count) {
    return static_cast<Item*>(allocate_managed(count * sizeof(Item)));
  }
  void deallocate(Item* data, std::size_t /*count*/) noexcept { free_managed(data); }
  bool operator==(const ManagedAllocator&) const = default;
};

template <class Item>
using Vector = std::vector<Item, ManagedAllocator<Item>>;

struct Launch {
  std::string kernel;  ///< Demangled, without its parameters.
  std::int64_t blocks = 0;
  std::int64_t warp_instructions = 0;  ///< Of PTX.
};

struct Counts {
  std::vector<Launch> launches;  ///< In the order in which they ended.
  std::int64_t copies = 0;
  std::int64_t pageable_copies = 0;  ///< From or to an address that no pin returned.
  std::int64_t allocations = 0;      ///< Calls that allocate, pin or free.
  std::int64_t host_waits = 0;
  std::int64_t early_host_reads = 0;  ///< Of pinned memory, by a warp that has slept under 1 ms.
  std::int64_t most_memory = 0;       ///< The peak of what `cudaMalloc` has handed out.
};

using Graph = std::shared_ptr<void>;

/// One GPU. Every test starts with idle GPUs that have the default settings.
class Gpu {
 public:
  explicit Gpu(int index = 0) : index_(index) {}

  [[nodiscard]] Device device() const { return {DeviceKind::cuda, index_}; }
  [[nodiscard]] Stream new_stream() const;
  /// Queues what stands for one of the application's kernels.
  void enqueue(Stream stream, std::function<void()> work) const;
  void synchronize(Stream stream = {}) const;
  /// Captures what `body` queues, in CUDA's global mode. Throws if the capture was spoilt.
  Graph capture(Stream stream, const std::function<void()>& body) const;
  void replay(const Graph& graph, Stream stream) const;

  /// While set, only `synchronize` runs this GPU's work.
  void stall(bool stalled) const;
  /// While set, the GPU's SMs are all taken: copies run, and kernels do not start.
  void occupy(bool occupied) const;
  /// While set, work never runs merely because it has been queued for a while.
  void run_on_demand(bool only) const;
  /// Makes the `count`-th call from now that queues copies fail.
  void fail_copy(int count) const;
  void allow_peer_access(bool allowed) const;
  /// How much `cudaMalloc` may hand out in all.
  void limit_memory(std::int64_t bytes) const;

  /// What has happened since the last call.
  [[nodiscard]] Counts take_counts() const;

 private:
  int index_;
};

/// The rules of CUDA that were broken since the last call. A test that leaves any fails.
std::vector<std::string> take_faults();

}  // namespace tokenferry::stand_in
