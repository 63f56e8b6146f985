#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "core/check.hpp"

namespace tokenferry::fabric {

/// Whether a group has ended, and the first reason why. Any thread may call it.
class Health {
 public:
  void end(const PeerLost& why) {
    const std::scoped_lock lock(mutex_);
    if (!why_) why_ = why;
    ended_ = true;
  }

  [[nodiscard]] bool ended() const { return ended_; }

  /// Throws if the group has ended.
  void check(const char* operation) const {
    if (!ended_) return;
    const std::scoped_lock lock(mutex_);
    if (why_) {
      throw PeerLost(concat(operation, ": the group has ended (", why_->what(), ")"),
                     why_->ranks());
    }
  }

 private:
  mutable std::mutex mutex_;
  std::optional<PeerLost> why_;
  std::atomic<bool> ended_ = false;
};

}  // namespace tokenferry::fabric
