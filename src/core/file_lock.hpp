#pragma once

#include <filesystem>

#include "core/process_descriptor.hpp"

namespace tokenferry {

/// An exclusive `flock` that ends with this object or its process. A forked child does not keep it.
class FileLock {
 public:
  /// Makes the file if it is missing. Throws Error, starting with `origin`, if it cannot.
  FileLock(const std::filesystem::path& path, const char* origin);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock() { release(); }

  /// False if someone else has it.
  [[nodiscard]] bool held() const { return held_; }
  void release();

 private:
  ProcessDescriptor file_;
  bool held_;
};

}  // namespace tokenferry
