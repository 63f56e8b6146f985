#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#include "core/deadline.hpp"
#include "kv/job.hpp"

namespace tokenferry::kv {

/// A thread that runs jobs in order. Saves and loads have one each, so neither waits for the other.
class Lane {
 public:
  Lane();
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  /// Runs what is still queued.
  ~Lane();

  void submit(std::shared_ptr<Job> job);

  /// Waits for every job submitted so far, and returns the first failure since the last call.
  std::exception_ptr drain(const char* operation, Seconds timeout);

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Job>> queue_;
  std::int64_t submitted_ = 0;
  std::int64_t finished_ = 0;
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::thread thread_;  // Last, so that it starts once the rest exists.
};

}  // namespace tokenferry::kv
