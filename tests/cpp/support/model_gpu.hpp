#pragma once

#include <cstring>
#include <functional>
#include <memory>

#include "device/backend.hpp"
#include "device/cuda/grid.hpp"

namespace tokenferry::testing {

/// Stands in for a GPU, to test the CUDA path's logic without one.
///
/// Its streams are as lazy as CUDA allows: work runs only when the host asks after an event that
/// depends on it. So a missing wait gives wrong data every time. New memory holds rubbish, and a
/// copy that spans two pins fails, as it does in CUDA.
class ModelGpu final : public device::Backend, private device::PeerMemory {
 public:
  /// `peer_access` false makes it unable to share its memory.
  explicit ModelGpu(bool peer_access = true);
  ~ModelGpu() override;

  void enqueue(Stream stream, std::function<void()> work);
  /// Runs all that is queued on `stream`.
  void synchronize(Stream stream = {});
  /// Makes the `count`-th copy from now throw.
  void fail_copy(int count);
  /// While set, asking after an event runs nothing.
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
  void copy(std::span<const device::Copy> copies, Stream stream) override;

 private:
  device::IpcHandle share(const device::Memory& memory) override;
  device::Memory open(const device::IpcHandle& handle) override;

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
    gpu_->enqueue(stream, [kernel, blocks, backwards = flip<Kernel>()] {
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
    });
  }

 private:
  template <class Kernel>
  static bool flip() {
    thread_local bool backwards = false;
    backwards = !backwards;
    return backwards;
  }

  ModelGpu* gpu_;
};

}  // namespace tokenferry::testing
