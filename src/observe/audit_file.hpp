#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "core/file_descriptor.hpp"
#include "core/file_lock.hpp"
#include "observe/audit_line.hpp"

namespace tokenferry::observe {

/// Appends entries to a chain of files, and goes on where an earlier process has stopped.
class AuditFile {
 public:
  /// Locks the log. Throws, and changes nothing, if it is another process's or another key's.
  AuditFile(const std::filesystem::path& path, const AuditKeys& keys, std::int64_t rotate_bytes);

  /// Whether the log was new or ended in a closing entry.
  [[nodiscard]] bool was_closed() const { return was_closed_; }
  /// The size of an unfinished last line, which has been removed.
  [[nodiscard]] std::int64_t cut_bytes() const { return cut_bytes_; }
  [[nodiscard]] std::int64_t entries() const { return last_.number; }
  /// How often someone else has removed, replaced or shortened the log.
  [[nodiscard]] std::int64_t disturbances() const { return disturbances_; }

  /// Writes all of the entries durably, or throws Error and writes none.
  void append(std::span<const std::string> entries);

 private:
  /// Sets `last_` from a file, and returns the size of its whole lines.
  std::int64_t resume(const FileDescriptor& file, const std::filesystem::path& path);
  void rotate();
  /// Goes on in the file that has the log's name, if that is no longer the one being written.
  void follow_name();

  std::filesystem::path path_;
  const AuditKeys& keys_;
  std::int64_t rotate_bytes_;
  FileLock lock_;
  FileDescriptor file_;
  std::int64_t bytes_ = 0;
  AuditLine last_;
  bool was_closed_ = true;
  std::int64_t cut_bytes_ = 0;
  std::int64_t disturbances_ = 0;
};

}  // namespace tokenferry::observe
