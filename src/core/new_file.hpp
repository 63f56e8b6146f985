#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <string>
#include <string_view>

#include "core/check.hpp"
#include "core/file_descriptor.hpp"

namespace tokenferry {

inline constexpr mode_t kOwnerOnly = S_IRUSR | S_IWUSR;

/// Writes a file that does not exist yet, durably, or else leaves none.
inline void write_new_file(const char* operation, const std::string& path, std::string_view text,
                           mode_t mode) {
  const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!file.valid()) fail_system(errno, operation, ": cannot create ", path);
  errno = ENOSPC;  // What a short write means.
  if (write(file.get(), text.data(), text.size()) != std::ssize(text) || fsync(file.get()) != 0) {
    const int cause = errno;
    unlink(path.c_str());
    fail_system(cause, operation, ": cannot write ", path);
  }
}

}  // namespace tokenferry
