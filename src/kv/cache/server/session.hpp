#pragma once

#include "kv/cache/server/labels.hpp"

namespace tokenferry::kv {

/// What all sessions of a server share.
struct Served {
  [[nodiscard]] protocol::Report::Reply report() const {
    return {capacity, clients, reserved_bytes, cache.stats(), labels.holdings()};
  }

  OwnCache& cache;
  Labels& labels;
  std::int64_t capacity;
  std::int64_t largest_chunk;  ///< That the tiers can hold.
  Seconds timeout;
  KVStoreOptions::Log log = [](const std::string& /*line*/) {};
  std::atomic<std::int64_t> clients = 0;
  std::atomic<std::int64_t> reserved_bytes = 0;
};

/// A server's side of one client: its leases and its spare buffers. It checks each request before
/// the cache sees it, and knows no socket. Any thread may call it.
///
/// No other client ever waits for this one's spare buffers, and its saves under way take at most
/// half of the pool. So a client that stops cannot hold up the rest.
class Session {
 public:
  /// Throws Error for a client that cannot be served.
  Session(Served& served, const protocol::Greeting& greeting);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  [[nodiscard]] protocol::Welcome welcome() const;
  /// The descriptors that go with it.
  [[nodiscard]] std::vector<int> files() const;

  struct Answer {
    Message reply;
    std::optional<LeaseId> opened{};  ///< To be released if the reply cannot be sent.
  };
  /// Throws Disconnected for a message of the wrong shape, and refuses one with a wrong value.
  Answer answer(std::span<const std::byte> message);

  /// So far, on all of its connections.
  [[nodiscard]] std::int64_t requests() const { return requests_; }

  void release(std::span<const LeaseId> leases);
  /// Ends its lookups, reads and writes, and returns their number. A read's last call then fails,
  /// so the client uses nothing that it has read since. A write keeps the room that the client may
  /// still fill, until it is released.
  std::int64_t revoke();
  /// Ends its leases, and takes no more. `with_writes` is for when the client can no longer write.
  /// Returns whether none is left.
  bool end(bool with_writes);

 private:
  struct LabelledPrompt;
  struct Entry;
  struct Driven;

  protocol::Nothing serve(const protocol::Ping& call);
  protocol::LookUp::Reply serve(protocol::LookUp& call);
  protocol::Nothing serve(const protocol::OpenRead& call);
  protocol::Nothing serve(protocol::OpenWrite& call);
  std::optional<Step> serve(const protocol::Next& call);
  bool serve(const protocol::Arrived& call);
  std::vector<Extent> serve(const protocol::Allocate& call);
  protocol::Nothing serve(const protocol::Shrink& call);
  Cache::Outcome serve(const protocol::Finish& call);
  std::int64_t serve(const protocol::Flush& call);
  protocol::Nothing serve(const protocol::ResetCounts& call);
  Cache::Stats serve(const protocol::Stats& call);
  protocol::Report::Reply serve(const protocol::Report& call);
  std::int64_t serve(protocol::Pin& call);
  Erasures serve(const protocol::Drop& call);

  /// An entry with the client's chunks under the server's keys, and no lease yet.
  std::shared_ptr<Entry> entry_for(protocol::Chunks chunks, std::int64_t begun = 0);
  void begin_transfer(const Entry& entry);
  void add(LeaseId lease, std::shared_ptr<Entry> entry);
  std::shared_ptr<Entry> find(LeaseId lease);
  Driven drive(LeaseId lease);
  template <class Chosen>
  std::int64_t remove_if(const Chosen& chosen);

  Served& served_;
  std::string model_;
  std::int64_t largest_chunk_;
  std::shared_ptr<Pool> pool_;
  std::atomic<std::int64_t> reserved_bytes_ = 0;
  std::atomic<std::int64_t> requests_ = 0;
  std::int64_t earlier_losses_;
  std::mutex mutex_;  // For the rest.
  Cache::Stats baseline_;
  std::map<LeaseId, std::shared_ptr<Entry>> entries_;
  std::int64_t weight_ = 0;  // Of the entries.
  bool ended_ = false;
};

}  // namespace tokenferry::kv
