#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "core/deadline.hpp"

// The bridge from the engine to Python's threads. The engine leaves requests in a queue and never
// calls Python, so it needs no GIL, and keeps its deadlines whatever those threads do.
namespace tokenferry {

class QueuedRequest {
 public:
  /// For the serving thread. `deliver` hands over the result, unless the engine has stopped
  /// waiting. What it throws fails the request.
  void complete(const std::function<void()>& deliver) {
    const std::scoped_lock lock(mutex_);
    if (over_.exchange(true)) return;
    try {
      deliver();
    } catch (const std::exception& error) {
      failure_ = error.what();
    }
    ended_.notify_all();
  }
  void fail(const std::string& cause) {
    complete([&] { failure_ = cause; });
  }
  /// Whether the engine still waits for an answer.
  [[nodiscard]] bool awaited() const { return !over_; }

  /// For the engine: whether the answer has come, within `patience`. Throws Error for a failure.
  bool answered(Seconds patience = {}) {
    std::unique_lock lock(mutex_);
    if (patience > Seconds::zero())
      ended_.wait_until(lock, Deadline(patience).end(), [this] { return over_.load(); });
    if (failure_) throw Error(*failure_);
    return over_;
  }
  /// Stops waiting, so that no result is delivered later. False if the answer has come.
  bool abandon() {
    const std::scoped_lock lock(mutex_);
    return !over_.exchange(true);
  }

 private:
  std::mutex mutex_;
  std::condition_variable ended_;
  std::atomic<bool> over_ = false;
  std::optional<std::string> failure_;
};

/// `Kind` derives from `QueuedRequest`.
template <class Kind>
class RequestQueue {
 public:
  void post(const std::shared_ptr<Kind>& request) {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back(request);
    closed_ ? fail_waiting() : posted_.notify_one();
  }

  /// As `QueuedRequest::abandon`, and no thread takes the request afterwards.
  bool withdraw(const std::shared_ptr<Kind>& request) {
    if (!request->abandon()) return false;
    const std::scoped_lock lock(mutex_);
    std::erase(waiting_, request);
    return true;
  }

  /// For the serving threads. Blocks, and returns null once the queue is closed.
  std::shared_ptr<Kind> next() {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [this] { return closed_ || !waiting_.empty(); });
    if (waiting_.empty()) return nullptr;
    auto request = std::move(waiting_.front());
    waiting_.pop_front();
    return request;
  }

  /// Fails every request that has not been taken, and all later ones.
  void close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    fail_waiting();
    posted_.notify_all();
  }
  [[nodiscard]] bool closed() const { return closed_; }

 private:
  void fail_waiting() {
    for (const auto& request : std::exchange(waiting_, {})) request->fail("the store is closed");
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::shared_ptr<Kind>> waiting_;
  std::atomic<bool> closed_ = false;
};

}  // namespace tokenferry
