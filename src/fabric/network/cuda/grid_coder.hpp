#pragma once

#include <utility>

#include "fabric/network/coder.hpp"
#include "record/cuda/open_kernel.hpp"
#include "record/cuda/seal_kernels.hpp"

namespace tokenferry::fabric {

/// Shows the record's kernels a task for each block. Raw bytes may have any address and size.
struct TaskAccess {
  using Bytes = device::Pack<std::byte, record::kUnit>;

  /// A block's own copy of its task, which is in host memory.
  struct Segment : SegmentTask {
    SegmentTask* task;
    std::uint32_t groups;
  };

  SegmentTask* tasks;

  [[nodiscard]] TF_HOST_DEVICE Segment segment(device::Position at) const {
    const SegmentTask task = tasks[at.block];
    return {task, &tasks[at.block], record::whole_units(task.raw_bytes) / record::kUnit};
  }
  TF_HOST_DEVICE static const record::Ticket& ticket(const Segment& segment) {
    return *segment.ticket;
  }
  TF_HOST_DEVICE static std::byte* start(const Segment& segment) { return segment.record; }
  TF_HOST_DEVICE static bool packed(const Segment& segment) { return segment.packed; }
  TF_HOST_DEVICE static record::Form& form(const Segment& segment) { return segment.task->form; }
  TF_HOST_DEVICE static void fail(const Segment& segment) { segment.task->failed = true; }

  TF_HOST_DEVICE static bool is_whole(const Segment& segment, std::uint32_t group) {
    return reinterpret_cast<std::uintptr_t>(segment.raw) % record::kUnit == 0 &&
           group < segment.raw_bytes / record::kUnit;
  }

  TF_HOST_DEVICE static device::Wide read(const Segment& segment, std::uint32_t group) {
    if (is_whole(segment, group)) return reinterpret_cast<const device::Wide*>(segment.raw)[group];
    Bytes bytes{};
    TF_UNROLL
    for (std::uint32_t i = 0; i < record::kUnit; ++i) {
      const std::uint32_t at = (group * record::kUnit) + i;
      if (at < segment.raw_bytes) bytes.items[i] = segment.raw[at];
    }
    return same_bits<device::Wide>(bytes);
  }

  TF_HOST_DEVICE static void write(const Segment& segment, std::uint32_t group,
                                   device::Wide value) {
    if (is_whole(segment, group)) {
      reinterpret_cast<device::Wide*>(segment.raw)[group] = value;
      return;
    }
    const auto bytes = same_bits<Bytes>(value);
    TF_UNROLL
    for (std::uint32_t i = 0; i < record::kUnit; ++i) {
      const std::uint32_t at = (group * record::kUnit) + i;
      if (at < segment.raw_bytes) segment.raw[at] = bytes.items[i];
    }
  }
};

template <class Launcher>
class GridCoder final : public Coder {
 public:
  explicit GridCoder(Launcher launcher) : launcher_(std::move(launcher)) {}

  void measure(std::span<SegmentTask> tasks, Stream stream) override {
    launch<record::Measure>(tasks, stream);
  }
  void seal(std::span<SegmentTask> tasks, Stream stream) override {
    launch<record::Seal>(tasks, stream);
  }
  void open(std::span<SegmentTask> tasks, Stream stream) override {
    launch<record::Open>(tasks, stream);
  }

 private:
  template <template <class> class Kernel>
  void launch(std::span<SegmentTask> tasks, Stream stream) {
    launcher_.launch(Kernel<TaskAccess>{{tasks.data()}}, std::ssize(tasks), stream);
  }

  Launcher launcher_;
};

}  // namespace tokenferry::fabric
