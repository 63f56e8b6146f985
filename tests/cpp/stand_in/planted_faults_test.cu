// Each test plants one fault, which the stand-in must find, beside its correct twin.
#include <gtest/gtest.h>

#include <algorithm>
#include <optional>
#include <set>
#include <thread>

#include "device/backend.hpp"
#include "device/cuda/launcher.hpp"
#include "device/cuda/warp.cuh"
#include "stand_in/stand_in.hpp"

namespace tokenferry::stand_in::planted {

struct Words {
  unsigned* data;
  int flaw;
};

__global__ void fill(const __grid_constant__ Words words) {
  words.data[threadIdx.x + words.flaw] = threadIdx.x;
}

__global__ void store_wide(const __grid_constant__ Words words) {
  *reinterpret_cast<uint4*>(words.data + words.flaw) = make_uint4(1, 2, 3, 4);
}

__global__ void reverse_block(const __grid_constant__ Words words) {
  __shared__ unsigned staged[64];
  staged[threadIdx.x] = threadIdx.x;
  if (words.flaw == 0) __syncthreads();
  words.data[threadIdx.x] = staged[63 - threadIdx.x];
}

__global__ void rotate_warp(const __grid_constant__ Words words) {
  __shared__ unsigned staged[64];
  staged[threadIdx.x] = threadIdx.x;
  if (words.flaw == 0) __syncwarp();
  words.data[threadIdx.x] = staged[threadIdx.x ^ 1];
}

__global__ void index_shared(const __grid_constant__ Words words) {
  __shared__ unsigned staged[64];
  staged[threadIdx.x + words.flaw] = threadIdx.x;
  __syncthreads();
  words.data[threadIdx.x] = staged[threadIdx.x ^ 1];
}

__global__ void shuffle_some(const __grid_constant__ Words words) {
  if (device::lane() >= words.flaw) {
    words.data[threadIdx.x] = __shfl_xor_sync(device::kAllLanes, threadIdx.x, 1);
  }
  __syncthreads();
  atomicAdd(words.data + threadIdx.x, 1);
}

__global__ void write_block_number(const __grid_constant__ Words words) {
  if (threadIdx.x == 0 && (words.flaw != 0 || blockIdx.x == 0)) words.data[0] = blockIdx.x;
}

__global__ void read_clock(const __grid_constant__ Words words) { words.data[0] = clock(); }

__global__ void scan_and_vote(const __grid_constant__ Words words) {
  unsigned steps = 0;  // Lanes part here, and must meet again.
  for (unsigned n = words.data[threadIdx.x]; n > 1; ++steps) n = n % 2 == 0 ? n / 2 : 3 * n + 1;
  words.data[threadIdx.x] = device::inclusive_sum(steps);
  words.data[32 + threadIdx.x] = __match_any_sync(device::kAllLanes, threadIdx.x % 3) &
                                 __ballot_sync(device::kAllLanes, threadIdx.x < 8);
}

class GpuStandIn : public ::testing::Test {
 protected:
  using Kernel = void (*)(Words);

  void launch(Kernel kernel, Words words, Stream stream = {}, device::Grid grid = {1, 64}) const {
    launcher.load(kernel);
    launcher.launch(kernel, grid, stream, words);
  }

  /// `program` must be clean when it gets 0, and break the rule that `words` name when it gets 1.
  void expect_found(const std::string& words, const std::function<void(int)>& program) const {
    program(0);
    gpu.synchronize();
    EXPECT_EQ(take_faults(), std::vector<std::string>());
    try {
      program(1);
    } catch (const std::runtime_error&) {  // CUDA reports some of them too.
    }
    gpu.synchronize();
    const auto faults = take_faults();
    ASSERT_FALSE(faults.empty());
    EXPECT_NE(faults[0].find(words), std::string::npos) << faults[0];
  }

  void expect_found(const std::string& words, Kernel kernel) {
    expect_found(words, [&](int flaw) { launch(kernel, {data.data(), flaw}); });
  }

  Gpu gpu;
  std::shared_ptr<device::Backend> backend = device::open_cuda(0);
  device::Launcher launcher{0};
  Vector<unsigned> data = Vector<unsigned>(64);
};

TEST_F(GpuStandIn, ExecutesWarpOperationsAfterLanesHaveParted) {
  for (unsigned lane = 0; lane < 32; ++lane) data[lane] = lane + 1;
  launch(scan_and_vote, {data.data(), 0}, {}, {1, 32});
  gpu.synchronize();
  EXPECT_EQ(Vector<unsigned>(data.begin(), data.begin() + 7),
            (Vector<unsigned>{0, 1, 8, 10, 15, 23, 39}));
  EXPECT_EQ(data[26] - data[25], 111U);
  EXPECT_EQ(data[32 + 4], 0b10010010U);
}

TEST_F(GpuStandIn, FindsAWriteOutOfBounds) { expect_found("outside any allocation", fill); }
TEST_F(GpuStandIn, FindsAMisalignedStore) { expect_found("misaligned", store_wide); }
TEST_F(GpuStandIn, FindsAMissingBarrier) { expect_found("race for byte", reverse_block); }
TEST_F(GpuStandIn, FindsAMissingWarpBarrier) { expect_found("race for byte", rotate_warp); }
TEST_F(GpuStandIn, FindsAnIndexPastSharedMemory) { expect_found("outside shared", index_shared); }
TEST_F(GpuStandIn, FindsAShuffleThatALaneMisses) { expect_found("never come", shuffle_some); }

TEST_F(GpuStandIn, FindsTheHostsAddressOfPinnedMemory) {
  std::vector<std::byte> host(256);
  const device::Memory pinned = backend->pin(host.data(), 256);
  expect_found("an address of the host's", [&](int flaw) {
    launch(fill, {reinterpret_cast<unsigned*>(flaw == 0 ? pinned.get() : host.data()), 0});
  });
}

TEST_F(GpuStandIn, FindsMemoryThatIsUnpinnedTooSoon) {
  std::vector<std::byte> host(256);
  gpu.run_on_demand(true);
  expect_found("released before its copy", [&](int flaw) {
    const device::Memory pinned = backend->pin(host.data(), 256);
    backend->copy_one({data.data(), pinned.get(), 256}, {});
    if (flaw == 0) gpu.synchronize();
  });
}

TEST_F(GpuStandIn, FindsAnotherGpusMemoryWithoutPeerAccess) {
  const std::array theirs{device::open_cuda(1)->allocate(256), device::open_cuda(2)->allocate(256)};
  backend->peer_memory()->reach(Gpu(1).device());
  expect_found("without peer access", [&](int flaw) {
    launch(fill, {reinterpret_cast<unsigned*>(theirs[flaw].get()), 0});
  });
}

TEST_F(GpuStandIn, FindsACallWithoutAContext) {
  expect_found("no context is current", [&](int flaw) {
    std::optional<device::ContextScope> scope;
    if (flaw == 0) scope.emplace(device::primary_context(0));
    cudaDeviceSynchronize();
  });
}

TEST_F(GpuStandIn, FindsAnAllocationThatSpoilsAnotherThreadsCapture) {
  expect_found("spoils a capture", [&](int flaw) {
    gpu.capture(gpu.new_stream(), [&] {
      std::jthread([&] {
        const device::ContextScope scope(device::primary_context(0));
        void* memory = nullptr;
        flaw == 0 ? void(backend->allocate(256)) : void(cudaMalloc(&memory, 256));
      });
    });
  });
}

TEST_F(GpuStandIn, FindsACaptureThatDependsOnWorkOutsideIt) {
  const Stream stream = gpu.new_stream();
  const device::Event event = backend->make_event();
  expect_found("from outside it", [&](int flaw) {
    backend->record(event, stream);
    gpu.capture(stream, [&] {
      if (flaw == 0) backend->record(event, stream);
      backend->wait(stream, event);
    });
  });
}

TEST_F(GpuStandIn, FindsAKernelThatWasNotLoaded) {
  expect_found("is not loaded", [&](int flaw) {
    const device::Launcher other(5);
    if (flaw == 0) other.load(fill);
    other.launch(flaw == 0 ? fill : store_wide, {1, 64}, {}, {data.data(), 0});
    Gpu(5).synchronize();
  });
}

TEST_F(GpuStandIn, RefusesAnInstructionThatItDoesNotKnow) {
  expect_found("unknown operand: %clock",
               [&](int flaw) { launch(flaw == 0 ? fill : read_clock, {data.data(), 0}); });
}

TEST_F(GpuStandIn, AMissingWaitBetweenStreamsGivesWrongData) {
  gpu.run_on_demand(true);
  for (const bool waits : {false, true}) {
    const Stream writer = gpu.new_stream();
    Vector<unsigned> copied(64);
    const device::Event written = backend->make_event();
    std::ranges::fill(data, 0);
    launch(fill, {data.data(), 0}, writer);
    backend->record(written, writer);
    if (waits) backend->wait({}, written);
    backend->copy_one({copied.data(), data.data(), 256}, {});
    gpu.synchronize();
    EXPECT_EQ(copied[63], waits ? 63U : 0U);
    gpu.synchronize(writer);
  }
}

TEST_F(GpuStandIn, CountingOnTheOrderOfBlocksGivesVaryingData) {
  for (const int flaw : {0, 1}) {
    std::set<unsigned> results;
    for (int round = 0; round < 20; ++round) {
      launch(write_block_number, {data.data(), flaw}, {}, {16, 32});
      gpu.synchronize();
      results.insert(data[0]);
    }
    EXPECT_EQ(results.size() > 1, flaw == 1);
  }
}

TEST_F(GpuStandIn, CountsTheCallsThatMakeTheHostWait) {
  gpu.run_on_demand(true);
  std::array<std::byte, 256> pageable{};
  launch(fill, {data.data(), 0});
  backend->finish(Stream{}, Seconds(60));
  backend->copy_one({pageable.data(), data.data(), 256}, {});
  backend->allocate(256).reset();
  const Counts counts = gpu.take_counts();
  EXPECT_EQ(counts.host_waits, 3);
  EXPECT_EQ(counts.pageable_copies, 1);
  EXPECT_EQ(counts.launches.at(0).kernel, "tokenferry::stand_in::planted::fill");
}

}  // namespace tokenferry::stand_in::planted
