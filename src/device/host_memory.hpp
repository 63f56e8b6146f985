#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

#include "core/file_descriptor.hpp"

namespace tokenferry::device {

using Memory = std::shared_ptr<std::byte>;  // As in backend.hpp, which the KV cache may not see.

/// What could be allocated now without swapping, or passing the limit of this process's cgroup or
/// of one above it. Tests give another `root`, with a /proc and a /sys of their own.
std::int64_t available_host_bytes(const std::filesystem::path& root = "/");

/// Private memory on huge pages where the host has them. Only what is touched becomes resident.
Memory map_private(std::int64_t bytes);

/// Memory that other processes of this user can map. It has no name in any file system, so it goes
/// with the last process that holds it, however that one ends. Core dumps leave it out.
class SharedMemory {
 public:
  /// Plain bytes, to be sent to a peer. It works while the creator holds the memory.
  struct Handle {
    std::int32_t process = 0;
    std::int32_t descriptor = -1;
    std::uint64_t inode = 0;
    std::int64_t bytes = 0;
  };

  /// Zeroed and resident, on `numa_node` if that is not -1 and has room.
  explicit SharedMemory(std::int64_t bytes, int numa_node = -1);
  explicit SharedMemory(const Handle& handle);

  /// Zeroed. Its pages are allocated by, and count against, whoever touches them first.
  struct Untouched {
    std::int64_t bytes;
  };
  explicit SharedMemory(Untouched size);

  /// All of a descriptor that another process has passed.
  struct Part {
    int descriptor;
    std::int64_t bytes;
  };
  /// Maps the parts one behind the other, resident. All but the last must be whole pages. A forked
  /// child does not keep them.
  explicit SharedMemory(std::span<const Part> parts);

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] const Handle& handle() const { return handle_; }

 private:
  FileDescriptor file_;
  Handle handle_;
  Memory memory_;
};

}  // namespace tokenferry::device
