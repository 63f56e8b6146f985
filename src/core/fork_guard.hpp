#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace tokenferry {

/// While any thread holds one, `fork` waits. A child has only the thread that forked, so it would
/// wait for good for a process-wide mutex that another thread held, or for a static that another
/// thread was initialising. Guards may nest. Their holder must not block, fork or take the GIL.
class ForkGuard {
 public:
  ForkGuard() {
    int seen = holders_;
    while (seen == kForking || !holders_.compare_exchange_weak(seen, seen + 1)) {
      if (seen != kForking) continue;
      pause();
      seen = holders_;
    }
  }
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard() { --holders_; }

 private:
  static constexpr int kForking = -1;

  static void pause() { std::this_thread::sleep_for(std::chrono::microseconds(50)); }
  static void before_fork() {
    for (int none = 0; !holders_.compare_exchange_strong(none, kForking); none = 0) pause();
  }
  static void after_fork() { holders_ = 0; }

  // A count, since a child cannot unlock a shared mutex that its parent locked.
  static inline std::atomic<int> holders_ = 0;
  static inline const int kRegistered = pthread_atfork(before_fork, after_fork, after_fork);
};

}  // namespace tokenferry
