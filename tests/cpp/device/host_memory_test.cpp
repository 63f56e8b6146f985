#include "device/host_memory.hpp"

#include <sys/stat.h>

#include "device/cpu/block_cache.hpp"
#include "support/expect.hpp"

namespace tokenferry::device {
namespace {

using testing::expect_error;

TEST(SharedMemory, IsSharedAndOnlyItsOwnerMayOpenIt) {
  const SharedMemory made((5 << 20) + 1, 0);
  const SharedMemory opened(made.handle());
  made.data()[5 << 20] = std::byte{7};
  EXPECT_EQ(opened.data()[5 << 20], std::byte{7});

  struct stat status{};
  ASSERT_EQ(fstat(made.handle().descriptor, &status), 0);
  EXPECT_EQ(status.st_mode & 0777U, 0600U);
  EXPECT_EQ(status.st_nlink, 0U);
}

TEST(SharedMemory, AStaleHandleOpensNothingElse) {
  const auto stale = SharedMemory(4096).handle();
  const SharedMemory successor(4096);
  ASSERT_EQ(successor.handle().descriptor, stale.descriptor);
  expect_error<Error>("no longer", [&] { const SharedMemory opened(stale); });
}

TEST(SharedMemory, RefusesMoreThanTheHostHas) {
  expect_error<Error>("are available", [] { const SharedMemory memory(std::int64_t{1} << 50); });
}

TEST(BlockCache, ReusesOnlyFreedBlocksThatFit) {
  constexpr std::int64_t kSize = 1 << 20;
  BlockCache cache;
  auto first = cache.allocate(kSize);
  *first = std::byte{1};
  EXPECT_EQ(*cache.allocate(kSize), std::byte{0});
  first.reset();
  EXPECT_EQ(*cache.allocate(4 * kSize), std::byte{0});
  EXPECT_EQ(*cache.allocate(kSize / 8), std::byte{0});
  EXPECT_EQ(*cache.allocate(kSize + 1000), std::byte{1});
}

TEST(BlockCache, BlocksOutliveIt) {
  const auto block = BlockCache().allocate(1 << 20);
  block.get()[(1 << 20) - 1] = std::byte{3};
  EXPECT_EQ(block.get()[(1 << 20) - 1], std::byte{3});
}

}  // namespace
}  // namespace tokenferry::device
