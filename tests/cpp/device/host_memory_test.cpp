#include "device/host_memory.hpp"

#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "device/cpu/block_cache.hpp"
#include "support/expect.hpp"
#include "support/folder.hpp"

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

/// A host with 1,024,000 bytes available, whose /proc and /sys are plain files.
class AvailableMemory : public ::testing::Test {
 protected:
  AvailableMemory() { write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 1000 kB\n"); }

  void write(const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root_.path() / name).parent_path());
    std::ofstream(root_.path() / name) << text;
  }
  std::int64_t available() { return available_host_bytes(root_.path()); }

 private:
  testing::Folder root_;
};

TEST_F(AvailableMemory, IsTheHostsWithoutACgroup) { EXPECT_EQ(available(), 1024000); }

TEST_F(AvailableMemory, IsTheLeastRoomInOwnCgroupAndItsAncestors) {
  write("proc/self/cgroup", "0::/slurm/job:7/step\n");
  write("proc/self/mountinfo",
        "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        "30 22 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n");
  write("sys/fs/cgroup/slurm/other/memory.max", "1\n");
  write("sys/fs/cgroup/slurm/job:7/step/memory.max", "max\n");
  EXPECT_EQ(available(), 1024000);
  write("sys/fs/cgroup/slurm/job:7/step/memory.max", "5000\n");
  write("sys/fs/cgroup/slurm/job:7/step/memory.stat", "anon 300\nfile 4000\nshmem 200\n");
  EXPECT_EQ(available(), 4500);
  write("sys/fs/cgroup/slurm/memory.max", "9000\n");
  write("sys/fs/cgroup/slurm/memory.stat", "anon 7000\nshmem 200\n");
  EXPECT_EQ(available(), 1800);
  write("sys/fs/cgroup/slurm/memory.max", "7000\n");
  EXPECT_EQ(available(), 0);
}

TEST_F(AvailableMemory, FindsTheRootOfACgroupNamespaceWhereverItIsMounted) {
  write("proc/self/cgroup", "0::/\n");
  write("proc/self/mountinfo", "30 22 0:26 / /my\\040groups ro - cgroup2 cgroup rw\n");
  write("my groups/memory.max", "5000\n");
  EXPECT_EQ(available(), 5000);
}

TEST_F(AvailableMemory, ReadsVersion1BesideAVersion2WithoutControllers) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:hugetlb,memory:/jobs/7\n0::/\n");
  write("proc/self/mountinfo",
        "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        "40 36 0:36 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,hugetlb,memory\n"
        "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n");
  write("sys/fs/cgroup/memory/other/memory.limit_in_bytes", "1\n");
  write("sys/fs/cgroup/memory/jobs/7/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(available(), 1024000);
  write("sys/fs/cgroup/memory/jobs/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/jobs/memory.stat",
        "rss 1\nshmem 1\ntotal_cache 4000\ntotal_rss 300\ntotal_shmem 200\n");
  EXPECT_EQ(available(), 4500);
}

TEST_F(AvailableMemory, ReadsAContainerThatMountsOnlyItsOwnCgroup) {
  write("proc/self/cgroup", "4:memory:/docker/abc\n");
  write("proc/self/mountinfo",
        "39 36 0:36 /docker/ab /neighbour ro - cgroup cgroup rw,memory\n"
        "40 36 0:36 /docker/abc /sys/fs/cgroup/memory ro master:9 - cgroup cgroup rw,memory\n");
  write("neighbour/memory.limit_in_bytes", "1\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  EXPECT_EQ(available(), 5000);
  write("sys/fs/cgroup/memory/memory.stat", "hierarchical_memory_limit 3000\ntotal_rss 100\n");
  EXPECT_EQ(available(), 2900);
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
