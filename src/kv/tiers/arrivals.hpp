#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "core/deadline.hpp"

namespace tokenferry::kv {

/// Counts the reads that each stage still waits for.
class Arrivals {
 public:
  explicit Arrivals(std::size_t stages) : left_(stages) {}

  void add(std::size_t stage, int reads) {
    const std::scoped_lock lock(mutex_);
    left_[stage] += reads;
    if (left_[stage] == 0) changed_.notify_all();
  }

  bool complete(std::size_t stage, Seconds patience) {
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, Deadline(patience).end(), [&] { return left_[stage] == 0; });
  }

  std::atomic<bool> stopped = false;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<int> left_;
};

}  // namespace tokenferry::kv
