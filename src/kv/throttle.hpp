#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <utility>

#include "kv/lane.hpp"

namespace tokenferry::kv {

/// Holds one tenant's transfers to a rate. They wait here and not in a lane, where other tenants'
/// would wait behind them. A transfer runs at full speed, and the next waits until it is paid for.
class Throttle {
 public:
  explicit Throttle(std::int64_t bytes_a_second) : rate_(static_cast<double>(bytes_a_second)) {}
  Throttle(const Throttle&) = delete;
  Throttle& operator=(const Throttle&) = delete;
  ~Throttle() { hurried_ = true; }

  void submit(Lane& lane, std::shared_ptr<Job> job) {
    queue_.submit([this, &lane, job = std::move(job)] {
      using namespace std::chrono_literals;
      const auto now = [this] { return Seconds(Deadline::Clock::now() - made_); };
      while (now() < due_ && !hurried_ && !job->ended(std::min<Seconds>(due_ - now(), 10ms))) {
      }
      // A tenant that was idle may catch up by a second.
      due_ = std::max(due_, now() - 1s);
      lane.submit(job);
      while (!job->ended(1s)) {
      }
      due_ += Seconds(static_cast<double>(job->account().bytes) / rate_);
    });
  }

  /// Waits for every job submitted so far. In a `hurry` they do not wait for the rate.
  void drain(const char* operation, Seconds timeout, bool hurry) {
    if (hurry) hurried_ = true;
    const bool done = queue_.done(queue_.newest(), timeout);
    if (hurry) hurried_ = false;
    if (!done) throw Error(concat(operation, ": transfers did not end in ", timeout.count(), " s"));
  }

 private:
  double rate_;
  Deadline::Clock::time_point made_ = Deadline::Clock::now();
  Seconds due_{};  // Since then.
  std::atomic<bool> hurried_ = false;
  TaskQueue queue_;  // Last, so that what is still queued runs while the rest exists.
};

}  // namespace tokenferry::kv
