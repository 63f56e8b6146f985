#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "tokenferry/errors.hpp"

namespace tokenferry {

/// A mutex for calls that run signal handlers while they wait. A handler that calls back gets an
/// error, and not a deadlock.
class CallLock {
 public:
  void lock() {
    if (held_here()) throw InvalidArgument("a signal handler may only close a group in mid-call");
    mutex_.lock();
    owner_ = std::this_thread::get_id();
  }

  void unlock() {
    owner_ = std::thread::id();
    mutex_.unlock();
  }

  [[nodiscard]] bool held_here() const { return owner_.load() == std::this_thread::get_id(); }

 private:
  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
};

}  // namespace tokenferry
