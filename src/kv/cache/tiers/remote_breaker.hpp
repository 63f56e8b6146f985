#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/worker.hpp"
#include "kv/cache/tiers/remote_queue.hpp"

namespace tokenferry::kv {

/// A circuit breaker in front of the queue. After a timeout or a failed read, no request is sent
/// until the server has answered a probe from the breaker's own thread. So an outage costs callers
/// one timeout, however long it lasts.
class RemoteBreaker {
 public:
  /// A probe reads the start of values whose names begin with `prefix`.
  RemoteBreaker(std::shared_ptr<RemoteQueue> queue, Tier& tier, std::string prefix);
  RemoteBreaker(const RemoteBreaker&) = delete;
  RemoteBreaker& operator=(const RemoteBreaker&) = delete;
  ~RemoteBreaker() { close(); }

  /// False, with nothing read, if the server is held to be down. Throws Error if the request fails.
  bool run(const std::shared_ptr<RemoteRequest>& request, const Holding::Sink& sink = {});
  /// Also closes the queue.
  void close();

 private:
  /// `names` are what the probes will ask for. With none, any name will do.
  void trip(std::vector<std::string> names);
  void pause_writes();
  void probe_while_down(const std::vector<std::string>& names);
  bool answers(std::vector<std::string> names);

  std::shared_ptr<RemoteQueue> queue_;
  Tier& tier_;
  std::string prefix_;
  std::mutex mutex_;
  std::condition_variable closing_;
  std::atomic<bool> down_ = false;
  std::int64_t probes_ = 0;
  // A server that is full or read-only refuses writes, and still serves hits.
  Seconds write_pause_length_{};
  Deadline write_pause_{Seconds(0)};
  Worker prober_;  // Last, so that it ends first.
};

}  // namespace tokenferry::kv
