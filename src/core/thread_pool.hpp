#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace tokenferry {

/// Splits loops over threads. The caller works beside the helpers, or alone if they are taken.
class ThreadPool {
 public:
  using Body = std::function<void(std::int64_t begin, std::int64_t end)>;

  explicit ThreadPool(int threads) : threads_(threads) {}
  ~ThreadPool();

  /// Covers [0, count) with calls of `body`, which must not throw. `item_bytes` is the memory that
  /// one item touches: a loop too small to repay a wake-up stays on the caller's thread.
  void for_ranges(std::int64_t count, std::int64_t item_bytes, const Body& body);

 private:
  void help();
  void take_ranges();

  int threads_;
  std::mutex caller_;  // Held by the thread whose loop the helpers run.
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable idle_;
  const Body* body_ = nullptr;  // Set while a loop is open to helpers.
  std::int64_t count_ = 0;
  std::int64_t step_ = 0;
  std::atomic<std::int64_t> next_ = 0;
  int helping_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> helpers_;  // Started by the first loop that needs them.
};

}  // namespace tokenferry
