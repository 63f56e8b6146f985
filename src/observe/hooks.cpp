#include "observe/hooks.hpp"

#include <pthread.h>

#include <mutex>
#include <thread>
#include <utility>

namespace tokenferry::observe {
namespace {

struct Queue {
  std::mutex mutex;
  Inbox::Round round;
  bool lossless = false;
  std::string refusal;
  Promise promise = std::make_shared<char>();
};

/// Never freed, since the engine's threads may outlast the statics.
Queue*& queue() {
  static auto* shared = new Queue();
  return shared;
}

}  // namespace

void Inbox::prepare_for_forks() {
  queue();  // A fork must not find a thread initialising it.
  pthread_atfork(nullptr, nullptr, close_in_child);
}

// A forked child has no observer's thread, and its copy of the mutex may be held.
void Inbox::close_in_child() {
  open_ = refusing_ = false;
  queue() = new Queue();
}  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): the parent's queue is left alone.

void Inbox::open(bool lossless) {
  const std::scoped_lock lock(queue()->mutex);
  if (open_.exchange(true)) refuse("observe", "a process has one observer at a time");
  queue()->lossless = lossless;
}

Inbox::Round Inbox::take() {
  const std::scoped_lock lock(queue()->mutex);
  refusing_ = !queue()->refusal.empty();
  return std::exchange(queue()->round, {});
}

Promise promise() {
  if (!on()) return nullptr;
  const std::scoped_lock lock(queue()->mutex);
  return queue()->promise;
}

std::int64_t Inbox::await_promises(Seconds timeout) {
  std::unique_lock lock(queue()->mutex);
  const std::weak_ptr made = std::exchange(queue()->promise, std::make_shared<char>());
  lock.unlock();
  for (const Deadline deadline(timeout); !made.expired() && !deadline.passed();)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return made.use_count();
}

void Inbox::close() {
  const std::scoped_lock lock(queue()->mutex);
  open_ = refusing_ = false;
  queue()->refusal.clear();
}

void Inbox::refuse_work(const std::string& why) {
  const std::scoped_lock lock(queue()->mutex);
  if (!open_ || why == queue()->refusal) return;
  queue()->refusal = why;
  refusing_ = !why.empty();
}

void Inbox::throw_refusal(const char* operation) {
  const std::scoped_lock lock(queue()->mutex);
  const std::string& why = queue()->refusal;
  throw Error(concat(operation, ": refused, since it could not be audited: ",
                     why.empty() ? "the log has fallen behind" : why));
}

void post(Event event) {
  Queue& shared = *queue();
  const std::scoped_lock lock(shared.mutex);
  if (!on()) return;
  const bool full = shared.round.events.size() >= Inbox::kMost;
  if (full && !shared.lossless) {
    ++shared.round.dropped;
    return;
  }
  if (full) Inbox::refusing_ = true;
  shared.round.events.push_back(std::move(event));
}

void post_refusal(const char* operation, const std::string* tenant, const char* cause) {
  if (!on()) return;
  const auto tell = [&](const char* kind, const Error& error) {
    post({tenant != nullptr
              ? Refusal{operation, kind, *tenant}
              : Refusal{operation, kind, std::nullopt, cause != nullptr ? cause : error.what()}});
  };
  try {
    throw;
  } catch (const AccessDenied& error) {
    tell("access", error);
  } catch (const IntegrityError& error) {
    tell("integrity", error);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the caller goes on handling it.
  }
}

}  // namespace tokenferry::observe
