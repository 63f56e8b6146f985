#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "core/deadline.hpp"

// Waits that Ctrl-C can end. Only a thread inside an `InterruptScope` is ever interrupted.
namespace tokenferry {

inline constexpr std::chrono::milliseconds kInterruptPeriod{20};

/// While it lasts, this thread's waits call `check` now and then, and end with what that throws.
class InterruptScope {
 public:
  using Check = void (*)();

  explicit InterruptScope(Check check) : outer_(std::exchange(current_, check)) {}
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope() { current_ = outer_; }

  static bool active() { return current_ != nullptr; }
  /// It may run a signal handler that calls back, so hold no lock but an `InterruptibleMutex`.
  static void check() {
    if (active()) current_();
  }

 private:
  static inline thread_local Check current_ = nullptr;
  Check outer_;
};

/// Whether `reached` came true within `patience`. An interrupt leaves `lock` unlocked.
template <class Reached>
bool wait_interruptibly(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                        Seconds patience, const Reached& reached) {
  const Deadline deadline(patience);
  if (!InterruptScope::active()) return changed.wait_until(lock, deadline.end(), reached);
  while (!changed.wait_until(lock, std::min(deadline.end(), Deadline(kInterruptPeriod).end()),
                             reached)) {
    if (deadline.passed()) return false;
    lock.unlock();
    InterruptScope::check();
    lock.lock();
  }
  return true;
}

/// A mutex that may be held during a long wait. A signal handler on the holder's thread gets it
/// too, so the holder must expect changes after each wait.
class InterruptibleMutex {
 public:
  void lock() {
    // ThreadSanitizer does not know the call that a steady clock leads to.
    while (!mutex_.try_lock_until(std::chrono::system_clock::now() + kInterruptPeriod))
      InterruptScope::check();
  }
  void unlock() { mutex_.unlock(); }

 private:
  std::recursive_timed_mutex mutex_;
};

}  // namespace tokenferry
