#include "kv/tiers/remote_queue.hpp"

#include <algorithm>
#include <utility>

namespace tokenferry::kv {
namespace {

// A request gets one more timeout for each so many bytes.
constexpr double kBytesInTimeout = 4e6;

}  // namespace

void RemoteRequest::finish(std::span<const ByteView> values) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(over_, true)) return;
  try {
    for (std::size_t i = 0; *sink_ && i < std::min(values.size(), items.size()); ++i)
      (*sink_)(i, values[i]);
  } catch (const std::exception& error) {
    failure_ = error.what();
  }
  ended_.notify_all();
}

void RemoteRequest::fail(std::string cause) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(over_, true)) return;
  failure_ = std::move(cause);
  ended_.notify_all();
}

void RemoteQueue::run(const std::shared_ptr<RemoteRequest>& request, const Holding::Sink& sink) {
  double bytes = 0;
  for (const auto& item : request->items) bytes += static_cast<double>(item.bytes);
  const Seconds patience = timeout_ * (1 + (bytes / kBytesInTimeout));
  request->sink_ = &sink;
  {
    const std::scoped_lock lock(mutex_);
    if (closed_) throw Error("the store is closed");
    requests_.push_back(request);
    posted_.notify_one();
  }
  std::unique_lock lock(request->mutex_);
  if (request->ended_.wait_until(lock, Deadline(patience).end(), [&] { return request->over_; })) {
    if (request->failure_) throw Error(*request->failure_);
    return;
  }
  request->over_ = true;
  lock.unlock();
  const std::scoped_lock queued(mutex_);
  std::erase(requests_, request);
  throw Error(concat("the server did not answer in ", patience.count(), " s"));
}

std::shared_ptr<RemoteRequest> RemoteQueue::next() {
  std::unique_lock lock(mutex_);
  posted_.wait(lock, [this] { return closed_ || !requests_.empty(); });
  if (requests_.empty()) return nullptr;
  auto request = std::move(requests_.front());
  requests_.pop_front();
  return request;
}

void RemoteQueue::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  for (const auto& request : std::exchange(requests_, {})) request->fail("the store is closed");
  posted_.notify_all();
}

}  // namespace tokenferry::kv
