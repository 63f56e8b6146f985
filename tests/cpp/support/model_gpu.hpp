#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "device/backend.hpp"
#include "device/cuda/grid.hpp"

namespace tokenferry::testing {

/// Stands in for a GPU, to test the CUDA path's logic without one.
///
/// Its streams are as lazy as CUDA allows: work runs only when the host asks after an event that
/// depends on it, or another GPU waits for a flag that it raises. So a missing wait gives wrong
/// data every time. New memory holds rubbish, and a copy that spans two pins fails, as it does in
/// CUDA.
class ModelGpu final : public device::Backend, private device::PeerMemory {
 public:
  struct Work {
    std::function<void()> run;
    const std::uint32_t* raises = nullptr;
    /// If set, it cannot run while this names a flag.
    std::function<const std::uint32_t*()> lacks{};
  };
  using Graph = std::vector<Work>;

  /// `peer_access` false makes it unable to share its memory.
  explicit ModelGpu(bool peer_access = true);
  ~ModelGpu() override;

  void enqueue(Stream stream, Work work);
  void enqueue(Stream stream, std::function<void()> run) { enqueue(stream, Work{std::move(run)}); }
  /// What `body` queues on `stream`, which then has not been queued.
  Graph make_graph(Stream stream, const std::function<void()>& body);
  /// Runs all that is queued on `stream`.
  void synchronize(Stream stream = {});
  /// Makes the `count`-th copy from now throw.
  void fail_copy(int count);
  /// While set, only `synchronize` runs its work.
  void stall(bool stalled);

  [[nodiscard]] Device device() const override { return {}; }
  [[nodiscard]] int numa_node() const override { return 0; }
  device::PeerMemory* peer_memory() override { return this; }
  device::Memory allocate(std::int64_t bytes) override;
  device::Memory allocate_pinned(std::int64_t bytes) override { return allocate(bytes); }
  device::Memory pin(std::byte* host, std::int64_t bytes) override;
  device::OwnedStream make_stream() override;
  device::Event make_event() override;
  void record(const device::Event& event, Stream stream) override;
  void wait(Stream stream, const device::Event& event) override;
  bool passed(const device::Event& event) override;
  device::Event stamp(Stream stream) override;
  Seconds between(const device::Event& first, const device::Event& second) override;
  void copy(std::span<const device::Copy> copies, Stream stream) override;
  void signal(std::uint32_t* flag, std::uint32_t value, Stream stream) override;
  void await(const std::uint32_t* flag, std::uint32_t value, Stream stream) override;
  std::uint64_t capture(Stream stream) override;
  void finish_all() override;

 private:
  device::IpcHandle share(const device::Memory& memory) override;
  device::Memory open(const device::IpcHandle& handle) override;

  void reach(Device /*other*/) override {}

  struct State;
  std::unique_ptr<State> state_;
};

/// Runs a kernel's threads one after another, phase by phase. Blocks and threads go backwards in
/// every other launch, so that a kernel that counts on their order fails.
class ModelLauncher {
 public:
  explicit ModelLauncher(ModelGpu& gpu) : gpu_(&gpu) {}

  template <class Kernel>
  void launch(const Kernel& kernel, std::int64_t blocks, Stream stream) const {
    ModelGpu::Work work;
    work.run = [kernel, blocks, backwards = flip<Kernel>()] {
      for (std::int64_t b = 0; b < blocks; ++b) {
        typename Kernel::Shared shared;
        std::memset(static_cast<void*>(&shared), 0x5a, sizeof shared);
        for (int phase = 0; phase < Kernel::kPhases; ++phase) {
          for (int t = 0; t < Kernel::kThreads; ++t) {
            kernel(phase,
                   backwards ? device::Position{blocks - 1 - b, Kernel::kThreads - 1 - t}
                             : device::Position{b, t},
                   shared);
          }
        }
      }
    };
    if constexpr (requires { kernel.flag->count; }) work.raises = &kernel.flag->count;
    if constexpr (requires { kernel.came(0); }) work.lacks = [kernel] { return lacking(kernel); };
    gpu_->enqueue(stream, std::move(work));
  }

 private:
  /// For a kernel that would spin.
  static const std::uint32_t* lacking(const auto& kernel) {
    kernel.announce();
    for (int other = 0; other < kernel.ranks && !kernel.ended(); ++other) {
      if (!kernel.came(other)) return &kernel.pages[other]->flags[kernel.flag].count;
    }
    return nullptr;
  }

  template <class Kernel>
  static bool flip() {
    thread_local bool backwards = false;
    backwards = !backwards;
    return backwards;
  }

  ModelGpu* gpu_;
};

}  // namespace tokenferry::testing
