#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "core/files.hpp"
#include "kv/cache/space.hpp"

namespace tokenferry::kv {

/// Offsets, sizes and addresses are multiples of this, as reading past the page cache needs.
inline constexpr std::int64_t kDiskBlock = 4096;

/// One range of addresses, kept in large files that grow as they are written. They bypass the page
/// cache where the file system allows: the pool is the cache. Any thread may read, beside one that
/// makes the other calls.
///
/// It stays with the folder that it opened, so it never touches another that takes the same path.
class DiskFiles {
 public:
  static constexpr std::int64_t kFileBytes = std::int64_t{16} << 30;

  explicit DiskFiles(std::filesystem::path folder, std::int64_t file_bytes = kFileBytes);

  static bool is_data_file(const std::filesystem::path& path);

  /// The size of all files when this object was made.
  [[nodiscard]] std::int64_t bytes_found() const;
  /// Whether the files then reached over this extent.
  [[nodiscard]] bool covered(Extent extent) const;

  /// Whether the path still leads to every file, with all that was written to it.
  [[nodiscard]] bool intact();

  void write(std::int64_t offset, std::span<const std::byte> bytes);
  void read(std::int64_t offset, std::span<std::byte> bytes);
  /// Makes the extents read as zeros, durably, and frees their blocks where the file system can. No
  /// file grows. It goes on after a failure, and returns the first cause in each file.
  [[nodiscard]] std::vector<std::string> wipe(std::span<const Extent> extents);
  void sync();
  /// Frees all from `end` on.
  void cut(std::int64_t end);
  void close();

 private:
  struct File {
    std::int64_t bytes = 0;
    std::shared_ptr<const FileDescriptor> descriptor{};  // Null until it is used.
  };

  [[nodiscard]] std::filesystem::path path_of(std::int64_t number) const;
  [[nodiscard]] std::map<std::int64_t, std::int64_t> list() const;
  /// The part of `extent` that lies in one file, which has at least `bytes`.
  void wipe_in(std::int64_t number, std::int64_t bytes, Extent extent);
  /// `flags` may be O_CREAT.
  std::shared_ptr<const FileDescriptor> open_file(std::int64_t number, int flags);

  std::filesystem::path folder_;
  std::int64_t file_bytes_;
  std::map<std::int64_t, std::int64_t> found_;  // Sizes by number.
  std::mutex mutex_;
  FileDescriptor directory_;
  std::map<std::int64_t, File> files_;
  bool closed_ = false;
};

}  // namespace tokenferry::kv
