#include "kv/cache/tiers/remote_queue.hpp"

#include <algorithm>
#include <exception>
#include <thread>
#include <utility>

#include "core/interrupt.hpp"

namespace tokenferry::kv {
namespace {

// A request gets one more timeout for each so many bytes.
constexpr double kBytesInTimeout = 4e6;

}  // namespace

void RemoteRequest::finish(std::span<const ByteView> values) {
  complete([&] {
    for (std::size_t i = 0; *sink_ && i < std::min(values.size(), items.size()); ++i)
      (*sink_)(i, values[i]);
  });
}

std::int64_t RemoteRequest::bytes() const {
  std::int64_t sum = 0;
  for (const Item& item : items) sum += item.bytes;
  return sum;
}

RemoteQueue::RemoteQueue(Seconds timeout, Seconds longest_stall)
    : timeout_(timeout),
      longest_stall_(longest_stall),
      beat_(std::min(timeout / 10, Seconds(0.02))) {}

Seconds RemoteQueue::timeout_for(std::int64_t bytes) const {
  return timeout_ * (1 + (static_cast<double>(bytes) / kBytesInTimeout));
}

bool RemoteQueue::run(const std::shared_ptr<RemoteRequest>& request, const Holding::Sink& sink,
                      const std::function<bool()>& give_up) {
  request->sink_ = &sink;
  requests_.post(request);
  {
    const std::scoped_lock lock(mutex_);
    if (open_++ == 0) opened_.notify_one();
  }
  std::optional<std::string> late;
  std::exception_ptr failure;
  try {
    late = await(*request, [&] { return closed() || give_up(); });
  } catch (...) {  // The client must first lose its way to `sink`.
    failure = std::current_exception();
  }
  const bool unanswered = requests_.withdraw(request);
  {
    const std::scoped_lock lock(mutex_);
    --open_;
  }
  if (failure) std::rethrow_exception(failure);
  if (unanswered && late) throw RemoteTimeout(*late);
  return !unanswered && request->answered();
}

std::optional<std::string> RemoteQueue::await(RemoteRequest& request,
                                              const std::function<bool()>& give_up) {
  const Seconds allowed = timeout_for(request.bytes());
  const Deadline limit(Seconds(std::min((allowed + longest_stall_).count(), 1e9)));
  Seconds before = client_time();
  for (Seconds counted{}; counted < allowed;) {
    if (request.answered(beat_)) return std::nullopt;
    InterruptScope::check();
    if (give_up()) return std::nullopt;
    if (limit.passed())
      return concat("the client's threads could not run for ", longest_stall_.count(), " s");
    // If this thread overslept, the whole process was stopped or had no core.
    const Seconds now = client_time();
    counted += std::min(now - std::exchange(before, now), 2 * beat_);
  }
  return concat("the server did not answer in ", allowed.count(), " s");
}

Seconds RemoteQueue::client_time() {
  const std::scoped_lock lock(mutex_);
  return stalled_since_.value_or(Deadline::Clock::now()).time_since_epoch() - stalled_;
}

bool RemoteQueue::heartbeat() {
  std::unique_lock lock(mutex_);
  if (const auto since = std::exchange(stalled_since_, std::nullopt))
    stalled_ += Deadline::Clock::now() - *since;
  while (true) {
    opened_.wait(lock, [this] { return closed() || open_ > 0; });
    if (closed()) return false;
    lock.unlock();
    std::this_thread::sleep_for(beat_);
    lock.lock();
    if (open_ == 0) continue;  // Quick requests cost the program's other threads no GIL.
    stalled_since_ = Deadline::Clock::now();
    return true;
  }
}

void RemoteQueue::close() {
  requests_.close();
  const std::scoped_lock lock(mutex_);
  opened_.notify_all();
}

}  // namespace tokenferry::kv
