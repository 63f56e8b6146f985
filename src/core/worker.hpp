#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "core/deadline.hpp"

namespace tokenferry {

/// Threads that start tasks in the order given. Any thread may call it.
class Worker {
 public:
  using Task = std::function<void()>;  ///< Must not throw.

  /// The threads start with the first task that needs them.
  explicit Worker(std::size_t threads = 1) : thread_count_(threads) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  /// Runs what is still queued.
  ~Worker();

  /// Returns the task's number. With `soon`, for a caller that will wait at once, the task runs on
  /// this thread unless others are ahead of it.
  std::int64_t submit(Task task, bool soon = false);
  /// The number of the newest task, or 0.
  std::int64_t newest();
  /// Whether all tasks up to `number` have run and let go of what they held, within `patience`.
  bool done(std::int64_t number, Seconds patience = {});

  /// Whether the caller is a worker's own thread.
  static bool inside();

 private:
  void work();

  std::size_t thread_count_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable ended_;
  std::deque<Task> queue_;
  std::int64_t started_ = 0;
  std::set<std::int64_t> running_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace tokenferry
