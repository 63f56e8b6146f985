#pragma once

#include "core/request_queue.hpp"
#include "kv/cache/tiers/tier.hpp"

namespace tokenferry::kv {

inline constexpr const char* kRemoteRoot = "tokenferry:1:";

class RemoteTimeout : public Error {
 public:
  using Error::Error;
};

/// One round trip to a key-value server, on a value of each name.
class RemoteRequest : public QueuedRequest {
 public:
  /// `list` asks for some more of the names under `kRemoteRoot`. Its one item is named by the
  /// position, which is empty at the start. It gives lines: the next position, which is empty at
  /// the end, and then a name each. `measure` gives each value's size in decimal digits.
  enum class Kind : std::uint8_t { read, write, erase, list, measure };
  struct Item {
    std::string name;
    /// Of the part of the value to read, or of the part of `data` to write.
    std::int64_t offset = 0;
    std::int64_t bytes = 0;
  };

  Kind kind = Kind::read;
  std::vector<Item> items;
  std::shared_ptr<std::byte[]> data;
  bool renews = true;  ///< Whether reading a value's start renews its time to live.

  /// For the client: what a read gave for each item.
  void finish(std::span<const ByteView> values);
  [[nodiscard]] std::int64_t bytes() const;

 private:
  friend class RemoteQueue;
  const Holding::Sink* sink_ = nullptr;
};

/// Requests for the threads of a database client, each with a deadline for the server.
class RemoteQueue {
 public:
  static constexpr int kReaders = 4;
  /// Enough to serve the readers, the writer and two lookups at once.
  static constexpr int kClientThreads = kReaders + 3;

  /// `timeout` is for a request of no size. `longest_stall` is how long a request waits for a
  /// client whose threads cannot run.
  explicit RemoteQueue(Seconds timeout, Seconds longest_stall = std::chrono::minutes(10));

  /// How long the server may take over a request of this size.
  [[nodiscard]] Seconds timeout_for(std::int64_t bytes) const;

  /// For the engine. False if `give_up` ended the wait. Throws RemoteTimeout if the request takes
  /// too long, and Error if it fails.
  bool run(const std::shared_ptr<RemoteRequest>& request, const Holding::Sink& sink,
           const std::function<bool()>& give_up);

  /// For the client. Blocks, and returns null once the queue is closed.
  std::shared_ptr<RemoteRequest> next() { return requests_.next(); }
  /// For a client whose threads can be kept from running, as Python's are by the GIL. One of them
  /// calls this in a loop, until it gives false. It returns every few milliseconds while a request
  /// is open, and the time until the next call does not count against the server.
  bool heartbeat();
  void close();
  [[nodiscard]] bool closed() const { return requests_.closed(); }

  /// Set by the client before the tier opens, if it has found the server silent.
  bool down_at_start = false;
  // The next two are set by the store as it opens.
  std::int64_t largest_value = 0;
  bool sealed = true;  ///< Decides only the names that probe a silent server.

 private:
  /// Waits until the request is over or `give_up`. Returns why not, if time ran out first.
  std::optional<std::string> await(RemoteRequest& request, const std::function<bool()>& give_up);
  /// A clock that stands still between heartbeats.
  Seconds client_time();

  Seconds timeout_;
  Seconds longest_stall_;
  Seconds beat_;
  RequestQueue<RemoteRequest> requests_;
  std::mutex mutex_;  // For the rest.
  std::condition_variable opened_;
  int open_ = 0;  // Requests that the engine waits for.
  Deadline::Clock::duration stalled_{};
  std::optional<Deadline::Clock::time_point> stalled_since_;
};

}  // namespace tokenferry::kv
