#pragma once

#include <exception>
#include <memory>
#include <mutex>
#include <utility>

#include "core/secret_memory.hpp"
#include "core/task_queue.hpp"
#include "kv/job.hpp"

namespace tokenferry::kv {

/// A thread that runs jobs in order. Each kind of transfer has one, so none waits for another.
class Lane {
 public:
  void submit(std::shared_ptr<Job> job) {
    queue_.submit([this, job = std::move(job)] {
      const auto failure = with_wiped_stack([&] { return job->run(); });
      const std::scoped_lock lock(mutex_);
      if (!failure_) failure_ = failure;
    });
  }

  /// Waits for every job submitted so far, and returns the first failure since the last call.
  std::exception_ptr drain(const char* operation, Seconds timeout) {
    if (!queue_.done(queue_.newest(), timeout)) {
      throw Error(concat(operation, ": transfers did not end in ", timeout.count(), " s"));
    }
    const std::scoped_lock lock(mutex_);
    return std::exchange(failure_, nullptr);
  }

 private:
  std::mutex mutex_;
  std::exception_ptr failure_;
  TaskQueue queue_;  // Last, so that what is still queued runs while the rest exists.
};

}  // namespace tokenferry::kv
