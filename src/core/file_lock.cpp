#include "core/file_lock.hpp"

#include <pthread.h>
#include <sys/file.h>

#include <mutex>
#include <set>
#include <utility>

#include "core/new_file.hpp"

namespace tokenferry {
namespace {

/// The descriptors of all locks, which a child closes as it starts.
struct LockFiles {
  std::mutex mutex;
  std::set<int*> files;

  static LockFiles& all() {
    static auto* const shared = new LockFiles();
    return *shared;
  }

  static void close_in_child() {
    for (int* file : all().files) close(std::exchange(*file, -1));
    all().mutex.unlock();
  }
};

}  // namespace

FileLock::FileLock(const std::filesystem::path& path, const char* origin) {
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { LockFiles::all().mutex.lock(); }, [] { LockFiles::all().mutex.unlock(); },
                     LockFiles::close_in_child);
  const std::scoped_lock lock(LockFiles::all().mutex);
  file_ = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, kOwnerOnly);
  held_ = file_ >= 0 && flock(file_, LOCK_EX | LOCK_NB) == 0;
  if (const int cause = errno; !held_ && cause != EWOULDBLOCK) {
    if (file_ >= 0) close(file_);
    fail_system(cause, origin, ": cannot open and lock ", path.string());
  }
  LockFiles::all().files.insert(&file_);
}

void FileLock::release() {
  const std::scoped_lock lock(LockFiles::all().mutex);
  LockFiles::all().files.erase(&file_);
  if (file_ < 0) return;
  flock(file_, LOCK_UN);  // A child that is just being spawned may still share it.
  close(std::exchange(file_, -1));
}

}  // namespace tokenferry
