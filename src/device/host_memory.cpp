#include "device/host_memory.hpp"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "core/check.hpp"
#include "core/environment.hpp"
#include "core/host_device.hpp"
#include "core/thread_pool.hpp"

namespace tokenferry::device {
namespace {

constexpr std::int64_t kHugePage = std::int64_t{2} << 20;
// Linux 5.14 and 6.1; C libraries older than those lack the names.
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;

/// The number after `name` in a file of "name number" lines.
std::optional<std::int64_t> field(const char* path, const std::string& name) {
  std::ifstream file(path);
  std::int64_t value = 0;
  for (std::string word; file >> word;) {
    if (word == name && file >> value) return value;
  }
  return std::nullopt;
}

/// Maps on a huge-page bound, without which the kernel cannot use huge pages. -1 maps no file.
Memory map_aligned(std::int64_t bytes, int file) {
  const std::int64_t span = bytes + (2 * kHugePage);
  void* range = mmap(nullptr, span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (range == MAP_FAILED) fail_system(errno, "cannot map ", bytes, " bytes of host memory");
  const auto address = reinterpret_cast<std::intptr_t>(range);
  Memory memory(static_cast<std::byte*>(range) + (round_up(address, kHugePage) - address),
                [range, span](std::byte*) { munmap(range, span); });
  const int flags = MAP_FIXED | (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
  if (mmap(memory.get(), bytes, PROT_READ | PROT_WRITE, flags, file, 0) == MAP_FAILED) {
    fail_system(errno, "cannot map ", bytes, " bytes of host memory");
  }
  madvise(memory.get(), bytes, MADV_HUGEPAGE);
  if (file >= 0) madvise(memory.get(), bytes, MADV_DONTDUMP);
  return memory;
}

void prefer_node(std::byte* data, std::int64_t bytes, int node) {
  std::array<std::uint64_t, 16> mask{};
  if (node < 0 || node >= 1024) return;
  mask[node / 64] = std::uint64_t{1} << (node % 64);
  // Containers may forbid this call; the memory is then slower, but as good.
  syscall(SYS_mbind, data, bytes, MPOL_PREFERRED, mask.data(), (mask.size() * 64) + 1, 0);
}

/// Faults the memory in now, so that no transfer pays for it.
void populate(std::byte* data, std::int64_t bytes) {
  std::atomic<bool> exhausted = false;
  ThreadPool threads(bytes > 64 * kHugePage ? environment::threads() : 1);
  threads.for_ranges(divide_up(bytes, kHugePage), kHugePage, [&](auto begin, auto end) {
    for (auto page = begin; page < end; ++page) {
      std::byte* start = data + (page * kHugePage);
      const auto length = std::min(kHugePage, bytes - (page * kHugePage));
      // Most hosts give shared memory no huge pages on a fault, but do when asked to collapse a
      // range that has one small page. Kernels without these requests fault on first use.
      if (length == kHugePage && madvise(start, 1, kPopulateWrite) == 0) {
        madvise(start, length, kCollapse);
      }
      if (madvise(start, length, kPopulateWrite) != 0 && errno != EINVAL) exhausted = true;
    }
  });
  if (exhausted) fail_system(ENOMEM, "cannot allocate ", bytes, " bytes of host memory");
}

}  // namespace

std::int64_t available_host_bytes() {
  const auto kibibytes = field("/proc/meminfo", "MemAvailable:");
  std::int64_t available = kibibytes ? *kibibytes * 1024 : std::numeric_limits<std::int64_t>::max();
  if (std::int64_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    const char* usage = "/sys/fs/cgroup/memory.stat";
    const auto held = field(usage, "anon").value_or(0) + field(usage, "shmem").value_or(0);
    available = std::min(available, limit - held);
  }
  return available;
}

Memory map_private(std::int64_t bytes) { return map_aligned(bytes, -1); }

SharedMemory::SharedMemory(std::int64_t bytes, int numa_node)
    : file_(memfd_create("tokenferry", MFD_CLOEXEC)) {
  struct stat status{};
  if (!file_.valid() || fchmod(file_.get(), S_IRUSR | S_IWUSR) != 0 ||
      fstat(file_.get(), &status) != 0) {
    fail_system(errno, "cannot create shared memory");
  }
  // Linux would grant the mapping, and kill a process once the pages ran out.
  if (const auto available = available_host_bytes(); bytes > available) {
    throw Error(
        concat("cannot allocate ", bytes, " bytes of host memory: ", available, " are available"));
  }
  if (ftruncate(file_.get(), bytes) != 0)
    fail_system(errno, "cannot size shared memory to ", bytes);
  handle_ = {getpid(), file_.get(), status.st_ino, bytes};
  memory_ = map_aligned(bytes, file_.get());
  prefer_node(data(), bytes, numa_node);
  populate(data(), bytes);
}

SharedMemory::SharedMemory(const Handle& handle) : handle_(handle) {
  const auto path = concat("/proc/", handle.process, "/fd/", handle.descriptor);
  const FileDescriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  struct stat status{};
  if (!file.valid() || fstat(file.get(), &status) != 0) fail_system(errno, "cannot open ", path);
  if (status.st_ino != handle.inode || status.st_size != handle.bytes) {
    throw Error(concat(path, " is no longer the shared memory that was offered"));
  }
  memory_ = map_aligned(handle.bytes, file.get());
}

}  // namespace tokenferry::device
