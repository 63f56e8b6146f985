#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "observe/events.hpp"

// What the engine calls. Without an observer each hook costs one load of a flag.
namespace tokenferry::observe {

/// The queue between the engine's threads and the process's one observer.
class Inbox {
 public:
  static constexpr std::size_t kMost = 200'000;

  struct Round {
    std::vector<Event> events;
    std::int64_t dropped = 0;
  };

  /// Throws if it is open. One that is `lossless` refuses work where another would drop events.
  static void open(bool lossless);
  static Round take();
  /// Waits, within `timeout`, for the promises made so far. Returns how many remain.
  static std::int64_t await_promises(Seconds timeout);
  static void close();
  /// New work is refused for this reason, until it is empty.
  static void refuse_work(const std::string& why);

 private:
  friend bool on();
  friend void admit(const char* operation);
  friend void post(Event event);
  static void throw_refusal(const char* operation);

  // Both are hints, and the queue's mutex orders the rest.
  [[gnu::constructor]] static void prepare_for_forks();
  static void close_in_child();

  static inline std::atomic<bool> open_ = false;
  static inline std::atomic<bool> refusing_ = false;
};

inline bool on() { return Inbox::open_.load(std::memory_order_relaxed); }

/// Throws Error where the operator wants no work that cannot be audited.
inline void admit(const char* operation) {
  if (Inbox::refusing_.load(std::memory_order_relaxed)) Inbox::throw_refusal(operation);
}

void post(Event event);

/// Held by work in the background until it has posted its event, so that an observer that stops can
/// wait for it. Null without one.
using Promise = std::shared_ptr<const void>;
Promise promise();

/// Posts the exception that is being handled, if it is AccessDenied or IntegrityError. Its message
/// goes along unless there is a `tenant` or another `cause`.
void post_refusal(const char* operation, const std::string* tenant = nullptr,
                  const char* cause = nullptr);

/// This point of a stream. In a graph, which keeps no times, it is the host's.
inline Moment now(device::Backend& backend, Stream stream) {
  const bool timed = backend.queues() && backend.capture(stream) == 0;
  return {Clock::now(), timed ? backend.stamp(stream) : nullptr};
}

/// An NVTX range on this thread, while there is an observer.
class Range {
 public:
  Range(const char* name, const char* part) : open_(on()) {
    if (!open_) return;
    thread_local std::string text;
    device::push_range(text.assign("tokenferry ").append(name).append(part).c_str());
  }
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range() {
    if (open_) device::pop_range();
  }

 private:
  bool open_;
};

}  // namespace tokenferry::observe
