#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "core/deadline.hpp"

namespace tokenferry {

/// A lock that is granted in the order of the requests. A holder that lets go and asks again comes
/// behind everyone who was waiting, which `std::mutex` does not promise.
class FairLock {
 public:
  /// A place in the queue, and then the lock, until it is destroyed. Any thread may destroy it.
  class Request {
   public:
    explicit Request(FairLock& lock) : lock_(lock) {
      const std::scoped_lock guard(lock_.mutex_);
      lock_.requests_.push_back(this);
    }
    Request(const Request&) = delete;
    Request& operator=(const Request&) = delete;
    ~Request() {
      const std::scoped_lock guard(lock_.mutex_);
      lock_.requests_.remove(this);
      lock_.changed_.notify_all();
    }

    /// Whether it has the lock, within `patience`.
    [[nodiscard]] bool granted(Seconds patience = {}) const {
      std::unique_lock guard(lock_.mutex_);
      return lock_.changed_.wait_until(guard, Deadline(patience).end(),
                                       [this] { return lock_.requests_.front() == this; });
    }

   private:
    FairLock& lock_;
  };

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<const Request*> requests_;
};

}  // namespace tokenferry
