#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "kv/tiers/tier.hpp"

namespace tokenferry::kv {

/// One round trip to a key-value server, on a value of each name.
class RemoteRequest {
 public:
  enum class Kind : std::uint8_t { read, write, erase };
  struct Item {
    std::string name;
    /// Of the part of the value to read, or of the part of `data` to write.
    std::int64_t offset = 0;
    std::int64_t bytes = 0;
  };

  Kind kind = Kind::read;
  std::vector<Item> items;
  std::shared_ptr<std::byte[]> data;

  /// For the client: what a read gave for each item, or else why the request failed. Nothing
  /// happens if the engine has stopped waiting.
  void finish(std::span<const ByteView> values);
  void fail(std::string cause);

 private:
  friend class RemoteQueue;
  std::mutex mutex_;
  std::condition_variable ended_;
  const Holding::Sink* sink_ = nullptr;
  bool over_ = false;
  std::optional<std::string> failure_;
};

/// Where the engine leaves requests for the threads of a database client. The engine never calls
/// the client, so it keeps its deadlines however the client or its server behaves.
class RemoteQueue {
 public:
  static constexpr int kReaders = 4;
  /// Enough to serve the readers, the writer and two lookups at once.
  static constexpr int kClientThreads = kReaders + 3;

  /// `timeout` is for a request of no size.
  explicit RemoteQueue(Seconds timeout) : timeout_(timeout) {}

  /// For the engine. Throws Error if the request fails or takes too long.
  void run(const std::shared_ptr<RemoteRequest>& request, const Holding::Sink& sink = {});

  /// For the client. Blocks, and returns null once the queue is closed.
  std::shared_ptr<RemoteRequest> next();
  void close();

 private:
  Seconds timeout_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::shared_ptr<RemoteRequest>> requests_;
  bool closed_ = false;
};

}  // namespace tokenferry::kv
