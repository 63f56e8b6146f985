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
class TaskQueue {
 public:
  using Task = std::function<void()>;  ///< Must not throw.

  explicit TaskQueue(int threads = 1);
  TaskQueue(const TaskQueue&) = delete;
  TaskQueue& operator=(const TaskQueue&) = delete;
  /// Runs what is still queued.
  ~TaskQueue();

  /// Returns the task's number.
  std::int64_t submit(Task task);
  /// The number of the newest task, or 0.
  std::int64_t newest();
  /// Whether all tasks up to `number` have run and let go of what they held, within `patience`.
  bool done(std::int64_t number, Seconds patience = {});

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable ended_;
  std::deque<Task> queue_;
  std::int64_t started_ = 0;
  std::set<std::int64_t> running_;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;  // Last, so that they end before the rest does.
};

}  // namespace tokenferry
