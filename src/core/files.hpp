#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include "core/file_descriptor.hpp"
#include "tokenferry/errors.hpp"

namespace tokenferry {

/// The file system, or a quota, has no room.
class DiskFull : public Error {
 public:
  using Error::Error;
};

// These throw Error, or DiskFull, and name `path`.
[[noreturn]] void fail_writing(int code, const std::filesystem::path& path);
void write_at(const FileDescriptor& file, const std::filesystem::path& path, std::int64_t offset,
              std::span<const std::byte> bytes);
/// Returns the number of bytes read, which is smaller only at the end of the file.
std::int64_t read_at(const FileDescriptor& file, const std::filesystem::path& path,
                     std::int64_t offset, std::span<std::byte> bytes);
void sync_file(const FileDescriptor& file, const std::filesystem::path& path);

/// The size of `file` if `path` still leads to it, or else -1.
std::int64_t size_in_place(const FileDescriptor& file, const std::filesystem::path& path);
/// When `file` last changed, in nanoseconds, or -1. Unlike the modification time, it cannot be set.
std::int64_t change_time(const FileDescriptor& file);

}  // namespace tokenferry
