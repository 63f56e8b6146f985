#include "kv/tiers/remote_breaker.hpp"

#include <algorithm>
#include <utility>

namespace tokenferry::kv {
namespace {

constexpr Seconds kBetweenProbes{0.25};

}  // namespace

RemoteBreaker::RemoteBreaker(std::shared_ptr<RemoteQueue> queue, Tally& tally, std::string prefix,
                             std::int64_t probe_bytes)
    : queue_(std::move(queue)),
      tally_(tally),
      prefix_(std::move(prefix)),
      probe_bytes_(probe_bytes),
      down_(queue_->down_at_start),
      prober_([this] { probe_while_down(); }) {}

bool RemoteBreaker::run(const std::shared_ptr<RemoteRequest>& request, const Holding::Sink& sink) {
  const bool reads = request->kind == RemoteRequest::Kind::read;
  std::unique_lock lock(mutex_);
  if (down_ || (!reads && !write_pause_.passed())) return false;
  lock.unlock();
  // A lookup stops waiting once another request has timed out. A load has more to lose than time.
  const bool lookup = reads && request->items.front().offset == 0;
  try {
    if (!queue_->run(request, sink, [&] { return lookup && down_; })) return false;
  } catch (const RemoteTimeout&) {
    // In a cluster, only these names lead to the node that is silent.
    std::vector<std::string> names;
    names.reserve(request->items.size());
    for (const auto& item : request->items) names.push_back(item.name);
    trip(std::move(names));
    if (!reads) pause_writes();
    throw;
  } catch (const Error&) {
    reads ? trip({}) : pause_writes();
    throw;
  }
  lock.lock();
  if (!reads) write_pause_length_ = {};
  return true;
}

void RemoteBreaker::close() {
  {
    const std::scoped_lock lock(mutex_);
    if (closed_.exchange(true)) return;
    changed_.notify_all();
  }
  queue_->close();
  prober_.join();
}

void RemoteBreaker::trip(std::vector<std::string> names) {
  const std::scoped_lock lock(mutex_);
  if (down_.exchange(true)) return;
  probe_names_ = std::move(names);
  changed_.notify_all();
}

void RemoteBreaker::pause_writes() {
  const std::scoped_lock lock(mutex_);
  if (!write_pause_.passed()) return;
  write_pause_length_ = std::clamp(2 * write_pause_length_, Seconds(0.25), Seconds(8));
  write_pause_ = Deadline(write_pause_length_);
}

void RemoteBreaker::probe_while_down() {
  std::unique_lock lock(mutex_);
  for (std::int64_t probe = 0;; ++probe) {
    changed_.wait(lock, [this] { return closed_ || down_; });
    if (changed_.wait_for(lock, kBetweenProbes, [this] { return closed_.load(); })) return;
    auto names = probe_names_;
    if (names.empty()) names.push_back(concat(prefix_, "probe:", probe));
    lock.unlock();
    const bool answered = answers(names);
    lock.lock();
    down_ = !answered;
  }
}

bool RemoteBreaker::answers(const std::vector<std::string>& names) {
  const auto request = std::make_shared<RemoteRequest>();
  for (const std::string& name : names) request->items.push_back({name, 0, probe_bytes_});
  try {
    return queue_->run(request, {}, [this] { return closed_.load(); });
  } catch (const Error& error) {
    if (!closed_) tally_.fault(error.what());
    return false;
  }
}

}  // namespace tokenferry::kv
