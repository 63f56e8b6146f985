#include "core/files.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>

#include "core/check.hpp"

namespace tokenferry {

void fail_writing(int code, const std::filesystem::path& path) {
  const auto message =
      concat("cannot write ", path.string(), ": ", std::generic_category().message(code));
  if (code == ENOSPC || code == EDQUOT || code == EFBIG) throw DiskFull(message);
  throw Error(message);
}

void write_at(const FileDescriptor& file, const std::filesystem::path& path, std::int64_t offset,
              std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto done = pwrite(file.get(), bytes.data(), bytes.size(), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) fail_writing(done < 0 ? errno : ENOSPC, path);
    offset += done;
    bytes = bytes.subspan(done);
  }
}

std::int64_t read_at(const FileDescriptor& file, const std::filesystem::path& path,
                     std::int64_t offset, std::span<std::byte> bytes) {
  std::int64_t all = 0;
  while (all < std::ssize(bytes)) {
    const auto done = pread(file.get(), &bytes[all], bytes.size() - all, offset + all);
    if (done < 0 && errno != EINTR) fail_system(errno, "cannot read ", path.string());
    if (done == 0) break;
    all += std::max<std::int64_t>(done, 0);
  }
  return all;
}

void sync_file(const FileDescriptor& file, const std::filesystem::path& path) {
  if (fdatasync(file.get()) != 0) fail_writing(errno, path);
}

std::int64_t size_in_place(const FileDescriptor& file, const std::filesystem::path& path) {
  struct stat opened{};
  struct stat named{};
  const bool same = fstat(file.get(), &opened) == 0 && stat(path.c_str(), &named) == 0 &&
                    opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
  return same ? opened.st_size : -1;
}

std::int64_t change_time(const FileDescriptor& file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) return -1;
  return (status.st_ctim.tv_sec * 1'000'000'000) + status.st_ctim.tv_nsec;
}

}  // namespace tokenferry
