#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "core/deadline.hpp"

namespace tokenferry {

/// Runs tasks one at a time, in order. One thread at a time may call it.
class Worker {
 public:
  using Task = std::function<void()>;  ///< Must not throw.

  Worker() = default;
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  /// Runs what is still queued.
  ~Worker();

  /// Returns the task's number. With `soon`, for a caller that will wait at once, the task runs on
  /// this thread unless others are ahead of it.
  std::int64_t submit(Task task, bool soon);

  /// Whether task `number` has run, after waiting at most `patience` for it.
  bool done(std::int64_t number, Seconds patience = {});

  /// Whether the caller is a worker's own thread.
  static bool inside();

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> queue_;
  std::int64_t submitted_ = 0;
  std::int64_t finished_ = 0;
  bool stopping_ = false;
  std::thread thread_;  // Started by the first task that needs it.
};

}  // namespace tokenferry
