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
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <limits>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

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
constexpr std::int64_t kMostShared = std::int64_t{1} << 56;

/// The number after `name` in a file of "name number" lines.
std::optional<std::int64_t> field(const std::filesystem::path& path, const std::string& name) {
  std::ifstream file(path);
  std::int64_t value = 0;
  for (std::string word; file >> word;) {
    if (word == name && file >> value) return value;
  }
  return std::nullopt;
}

bool lists_memory(const std::string& commas) {
  return ("," + commas + ",").find(",memory,") != std::string::npos;
}

/// mountinfo writes a space as \040, and a tab, a newline and a backslash likewise.
std::filesystem::path unescaped(std::string path) {
  for (std::size_t at = 0; (at = path.find('\\', at)) != std::string::npos; ++at)
    path.replace(at, 4, 1,
                 static_cast<char>(std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8)));
  return path;
}

/// This process's cgroup in the one hierarchy of v2, or in the memory hierarchy of v1.
std::optional<std::filesystem::path> own_cgroup(const std::filesystem::path& root, bool v2) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(file, id, ':') &&
                                          std::getline(file, controllers, ':') &&
                                          std::getline(file, path);) {
    if (v2 ? controllers.empty() : lists_memory(controllers)) return path;
  }
  return std::nullopt;
}

/// The folders of that cgroup and of its ancestors, as far up as they are mounted. A container
/// often mounts only its own.
std::vector<std::filesystem::path> cgroup_folders(const std::filesystem::path& root, bool v2) {
  std::vector<std::filesystem::path> folders;
  const auto own = own_cgroup(root, v2);
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; own && std::getline(mounts, line);) {
    // id, parent, device, what is mounted, where, ..., "-", type, source, options
    std::istringstream stream(line);
    const std::vector<std::string> words(std::istream_iterator<std::string>{stream}, {});
    const auto dash = std::ranges::find(words, "-");
    if (dash - words.begin() < 6 || words.end() - dash < 3) continue;
    if (v2 ? dash[1] != "cgroup2" : dash[1] != "cgroup" || !lists_memory(words.back())) continue;
    const auto below = own->lexically_relative(unescaped(words[3]));
    if (below.empty() || *below.begin() == "..") continue;
    folders.push_back(root / unescaped(words[4]).relative_path());
    for (const auto& name : below) {
      if (name != ".") folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

/// Nothing if the cgroup has no limit. Cached files do not count, since the kernel would drop them.
std::optional<std::int64_t> room_in_cgroup(const std::filesystem::path& folder, bool v2) {
  std::int64_t limit = 0;
  if (!(std::ifstream(folder / (v2 ? "memory.max" : "memory.limit_in_bytes")) >> limit))
    return std::nullopt;
  const auto usage = folder / "memory.stat";
  // v1 also tells the least limit of all ancestors, mounted or not.
  if (!v2) limit = std::min(limit, field(usage, "hierarchical_memory_limit").value_or(limit));
  const auto held = field(usage, v2 ? "anon" : "total_rss").value_or(0) +
                    field(usage, v2 ? "shmem" : "total_shmem").value_or(0);
  return std::max<std::int64_t>(limit - held, 0);
}

/// Maps on a huge-page bound, without which the kernel cannot use huge pages. -1 maps no file.
Memory map_aligned(std::int64_t bytes, int file, int access = PROT_READ | PROT_WRITE) {
  const std::int64_t span = bytes + (2 * kHugePage);
  void* range = mmap(nullptr, span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (range == MAP_FAILED) fail_system(errno, "cannot map ", bytes, " bytes of host memory");
  const auto address = reinterpret_cast<std::intptr_t>(range);
  Memory memory(static_cast<std::byte*>(range) + (round_up(address, kHugePage) - address),
                [range, span](std::byte*) { munmap(range, span); });
  const int flags = MAP_FIXED | (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
  if (mmap(memory.get(), bytes, access, flags, file, 0) == MAP_FAILED) {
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

/// Returns `bytes`. Linux would grant the mapping, and kill a process once the pages ran out.
std::int64_t available(std::int64_t bytes) {
  if (const auto room = available_host_bytes(); bytes > room)
    throw Error(
        concat("cannot allocate ", bytes, " bytes of host memory: ", room, " are available"));
  return bytes;
}

}  // namespace

std::int64_t available_host_bytes(const std::filesystem::path& root) {
  const auto kibibytes = field(root / "proc/meminfo", "MemAvailable:");
  std::int64_t available = kibibytes ? *kibibytes * 1024 : std::numeric_limits<std::int64_t>::max();
  for (const bool v2 : {true, false}) {
    for (const auto& folder : cgroup_folders(root, v2))
      available = std::min(available, room_in_cgroup(folder, v2).value_or(available));
  }
  return available;
}

Memory map_private(std::int64_t bytes) { return map_aligned(bytes, -1); }

SharedMemory::SharedMemory(std::int64_t bytes, int numa_node)
    : SharedMemory(Untouched{available(bytes)}) {
  prefer_node(data(), bytes, numa_node);
  populate(data(), bytes);
}

SharedMemory::SharedMemory(Untouched size)
    : file_(memfd_create("tokenferry", MFD_CLOEXEC | MFD_ALLOW_SEALING)) {
  const std::int64_t bytes = size.bytes;
  struct stat status{};
  if (!file_.valid() || fchmod(file_.get(), S_IRUSR | S_IWUSR) != 0 ||
      fstat(file_.get(), &status) != 0) {
    fail_system(errno, "cannot create shared memory");
  }
  // If one process could shrink it, the others would die of SIGBUS.
  if (ftruncate(file_.get(), bytes) != 0 ||
      fcntl(file_.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    fail_system(errno, "cannot size shared memory to ", bytes);
  }
  handle_ = {getpid(), file_.get(), status.st_ino, bytes};
  memory_ = map_aligned(bytes, file_.get());
}

SharedMemory::SharedMemory(std::span<const Part> parts) {
  for (const auto [descriptor, bytes] : parts) {
    struct stat status{};
    const int seals = fcntl(descriptor, F_GET_SEALS);
    if (fstat(descriptor, &status) != 0 || status.st_size != bytes || bytes > kMostShared ||
        seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
      throw Error(concat("the shared memory that was passed is not fixed at ", bytes, " bytes"));
    }
    available(std::max<std::int64_t>(0, bytes - (status.st_blocks * 512)));
    handle_.bytes += bytes;
  }
  memory_ = map_aligned(handle_.bytes, -1, PROT_NONE);
  std::byte* start = data();
  for (const auto [descriptor, bytes] : parts) {
    if (mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_SHARED, descriptor, 0) ==
        MAP_FAILED) {
      fail_system(errno, "cannot map ", bytes, " bytes of host memory");
    }
    for (const int advice : {MADV_HUGEPAGE, MADV_DONTDUMP, MADV_DONTFORK})
      madvise(start, bytes, advice);
    populate(start, bytes);
    start += bytes;
  }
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
