#include "fabric/network/coder.hpp"

#include "device/cuda/launcher.hpp"
#include "record/cuda/segments.cuh"

// Each kernel has a block for each task. Tasks are in host memory, so a block reads its own once.
namespace tokenferry::fabric {

struct CoderArguments {
  SegmentTask* tasks;
};

namespace {

using record::kBlockThreads;

/// A segment's raw bytes, which may have any address and size.
struct RawBytes {
  std::byte* start;
  std::uint32_t bytes;
  std::uint32_t step;

  __device__ __forceinline__ explicit RawBytes(const SegmentTask& task)
      : start(task.raw),
        bytes(task.raw_bytes),
        step(record::access_step(reinterpret_cast<std::uintptr_t>(start), bytes)) {}

  __device__ __forceinline__ std::byte* address(std::uint32_t at) const {
    return at < bytes ? start + at : nullptr;
  }
};

/// Has a barrier.
__device__ __forceinline__ const SegmentTask& fetch_task(const CoderArguments& arguments) {
  __shared__ SegmentTask task;
  if (threadIdx.x < sizeof task / record::kUnit) {
    reinterpret_cast<uint4*>(&task)[threadIdx.x] =
        reinterpret_cast<const uint4*>(arguments.tasks + blockIdx.x)[threadIdx.x];
  }
  __syncthreads();
  return task;
}

__device__ __forceinline__ record::SegmentAddress address_of(const SegmentTask& task) {
  return {task.record, task.number, task.raw_bytes};
}

}  // namespace

__global__ void __launch_bounds__(kBlockThreads, 4)
    measure_segments(const __grid_constant__ CoderArguments arguments) {
  __shared__ record::SegmentMeasurer measurer;
  const SegmentTask& task = fetch_task(arguments);
  const record::Form form = measurer.measure(RawBytes(task), task.raw_bytes, task.packed);
  if (threadIdx.x == 0) arguments.tasks[blockIdx.x].form = form;
}

__global__ void __launch_bounds__(kBlockThreads, 4)
    seal_segments(const __grid_constant__ CoderArguments arguments) {
  __shared__ record::SegmentSealer sealer;
  const SegmentTask& task = fetch_task(arguments);
  if (device::warp() == 0) {
    sealer.prepare(*task.context, address_of(task), task.form,
                   task.context->identity.header.record_bytes);
  }
  sealer.seal(RawBytes(task));
}

__global__ void __launch_bounds__(kBlockThreads, 4)
    open_segments(const __grid_constant__ CoderArguments arguments) {
  __shared__ record::SegmentOpener opener;
  const SegmentTask& task = fetch_task(arguments);
  opener.initialize();
  if (device::warp() == 0) opener.prepare(*task.context, address_of(task));
  __syncthreads();
  if (!opener.open(RawBytes(task)) && threadIdx.x == 0) arguments.tasks[blockIdx.x].failed = true;
}

namespace {

class CudaCoder final : public Coder {
 public:
  explicit CudaCoder(int index) : launcher_(index) {
    // A kernel that is loaded behind an all-to-all would wait for other ranks, without a deadline.
    launcher_.load(measure_segments, seal_segments, open_segments);
  }

  void measure(std::span<SegmentTask> tasks, Stream stream) override {
    launch(measure_segments, tasks, stream);
  }
  void seal(std::span<SegmentTask> tasks, Stream stream) override {
    launch(seal_segments, tasks, stream);
  }
  void open(std::span<SegmentTask> tasks, Stream stream) override {
    launch(open_segments, tasks, stream);
  }

 private:
  void launch(void (*kernel)(CoderArguments), std::span<SegmentTask> tasks, Stream stream) const {
    launcher_.launch(kernel, {std::ssize(tasks), kBlockThreads}, stream, {tasks.data()});
  }

  device::Launcher launcher_;
};

}  // namespace

std::unique_ptr<Coder> cuda_coder(int index) { return std::make_unique<CudaCoder>(index); }

}  // namespace tokenferry::fabric
