#include "kv/cache/tiers/remote_breaker.hpp"

#include <algorithm>
#include <utility>

namespace tokenferry::kv {
namespace {

constexpr Seconds kBetweenProbes{0.25};
constexpr std::int64_t kProbeBytes = 16;

}  // namespace

RemoteBreaker::RemoteBreaker(std::shared_ptr<RemoteQueue> queue, Tier& tier, std::string prefix)
    : queue_(std::move(queue)), tier_(tier), prefix_(std::move(prefix)) {
  if (queue_->down_at_start) trip({});
}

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
  queue_->close();
  const std::scoped_lock lock(mutex_);
  closing_.notify_all();
}

void RemoteBreaker::trip(std::vector<std::string> names) {
  if (down_.exchange(true)) return;
  prober_.submit([this, names = std::move(names)] { probe_while_down(names); });
}

void RemoteBreaker::pause_writes() {
  const std::scoped_lock lock(mutex_);
  if (!write_pause_.passed()) return;
  write_pause_length_ = std::clamp(2 * write_pause_length_, Seconds(0.25), Seconds(8));
  write_pause_ = Deadline(write_pause_length_);
}

void RemoteBreaker::probe_while_down(const std::vector<std::string>& names) {
  do {
    std::unique_lock lock(mutex_);
    if (closing_.wait_for(lock, kBetweenProbes, [this] { return queue_->closed(); })) return;
  } while (!answers(names));
  down_ = false;
}

bool RemoteBreaker::answers(std::vector<std::string> names) {
  if (names.empty()) names.push_back(concat(prefix_, "probe:", probes_++));
  const auto request = std::make_shared<RemoteRequest>();
  for (const std::string& name : names) request->items.push_back({name, 0, kProbeBytes});
  try {
    return queue_->run(request, {}, [] { return false; });
  } catch (const Error& error) {
    if (!queue_->closed()) tier_.fault(error.what());
    return false;
  }
}

}  // namespace tokenferry::kv
