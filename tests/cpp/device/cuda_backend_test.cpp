#include <gtest/gtest.h>

#include <numeric>

#include "device/backend.hpp"
#include "stand_in/stand_in.hpp"
#include "support/expect.hpp"

namespace tokenferry::device {
namespace {

using testing::expect_error;

TEST(GpuBackend, DescribesTheGpusAndRefusesOneThatIsNotThere) {
  stand_in::Gpu(1).allow_peer_access(false);
  const CudaInfo info = cuda_info();
  ASSERT_EQ(info.gpus.size(), stand_in::kDevices);
  EXPECT_EQ(info.gpus[2].pci_address, "ffff:02:00.0");
  EXPECT_EQ(info.gpus[2].peers, (std::vector{0, 1, 3, 4, 5, 6, 7}));
  EXPECT_TRUE(info.gpus[1].peers.empty());
  expect_error<InvalidArgument>("this process sees 8 GPUs", [] { open_cuda(8); });
}

TEST(GpuBackend, TakesMemoryBackFromTheFrameworksCache) {
  const auto backend = open_cuda(0);
  stand_in::Gpu().limit_memory(3 << 20);
  Memory cached = backend->allocate(2 << 20);
  expect_error<Error>("cudaMalloc of 2097152 bytes: out of memory",
                      [&] { backend->allocate(2 << 20); });
  on_out_of_memory([&] { cached.reset(); });
  const Memory window = backend->allocate(2 << 20);
  on_out_of_memory({});
  EXPECT_EQ(cached, nullptr);
}

TEST(GpuBackend, CopiesManyPiecesInOneCall) {
  const auto backend = open_cuda(0);
  const OwnedStream stream = backend->make_stream();
  stand_in::Vector<int> from(5);
  stand_in::Vector<int> to(5);
  std::iota(from.begin(), from.end(), 1);
  std::vector<Copy> copies(5);
  for (int i = 0; i < 5; ++i) copies[i] = {&to[4 - i], &from[i], sizeof(int)};
  backend->copy(copies, {stream.get()});
  backend->finish(Stream{stream.get()}, Seconds(60));
  EXPECT_EQ(to, (stand_in::Vector<int>{5, 4, 3, 2, 1}));
}

}  // namespace
}  // namespace tokenferry::device
