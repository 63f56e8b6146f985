#pragma once

#include <functional>

namespace tokenferry {

/// A file descriptor that a forked child closes as it starts. A lock or a connection then ends with
/// the process that made it.
class ProcessDescriptor {
 public:
  /// No thread forks during `open`, so it must not block. If it fails, `errno` is as it left it.
  explicit ProcessDescriptor(const std::function<int()>& open);
  ProcessDescriptor(const ProcessDescriptor&) = delete;
  ProcessDescriptor& operator=(const ProcessDescriptor&) = delete;
  ~ProcessDescriptor() { close(); }

  [[nodiscard]] bool valid() const { return number_ >= 0; }
  [[nodiscard]] int get() const { return number_; }
  void close();

 private:
  int number_ = -1;
};

}  // namespace tokenferry
