#pragma once

#include <chrono>

#include "core/check.hpp"

namespace tokenferry {

using Seconds = std::chrono::duration<double>;

/// A timeout must be positive, and short enough that the clock cannot overflow.
inline void check_timeout(const char* operation, Seconds timeout) {
  require_range(operation, "timeout in seconds", timeout.count(), 0.001, 1e9);
}

class Deadline {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Deadline(Seconds timeout)
      : start_(Clock::now()), end_(start_ + std::chrono::duration_cast<Clock::duration>(timeout)) {}

  [[nodiscard]] bool passed() const { return Clock::now() >= end_; }
  [[nodiscard]] Seconds waited() const { return Clock::now() - start_; }
  [[nodiscard]] Clock::time_point end() const { return end_; }

 private:
  Clock::time_point start_;
  Clock::time_point end_;
};

}  // namespace tokenferry
