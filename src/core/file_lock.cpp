#include "core/file_lock.hpp"

#include <sys/file.h>

#include "core/new_file.hpp"

namespace tokenferry {

FileLock::FileLock(const std::filesystem::path& path, const char* origin)
    : file_([&] { return open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, kOwnerOnly); }),
      held_(file_.valid() && flock(file_.get(), LOCK_EX | LOCK_NB) == 0) {
  if (!held_ && errno != EWOULDBLOCK)
    fail_system(errno, origin, ": cannot open and lock ", path.string());
}

void FileLock::release() {
  // A child that is just being spawned may still share it.
  if (file_.valid()) flock(file_.get(), LOCK_UN);
  file_.close();
}

}  // namespace tokenferry
