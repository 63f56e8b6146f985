#pragma once

#include <string>

#include "core/file_descriptor.hpp"

namespace tokenferry::fabric {

/// Equal for two processes exactly when they run on one kernel, see each other's ids and share a
/// network namespace. That is what makes them one host.
std::string process_space();

/// Tells when another process has ended, without mistaking a later one with its id for it.
class ProcessWatch {
 public:
  explicit ProcessWatch(int process);

  [[nodiscard]] bool ended() const;

 private:
  FileDescriptor status_;
};

}  // namespace tokenferry::fabric
