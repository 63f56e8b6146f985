#pragma once

#include <thread>

#include "kv/cache/server/connection.hpp"
#include "kv/client/pinned_pool.hpp"

namespace tokenferry::kv {

struct SharedCacheOptions {
  std::string socket;
  std::string model;
  std::int64_t largest_chunk = 0;  ///< 0 for a client that only looks up.
  Seconds timeout{};
  KVStoreOptions::Log log{};
  std::function<std::unique_ptr<PinnedPool>(std::shared_ptr<const device::SharedMemory>)> pin{};
};

/// The cache of a server, as one client sees it. Without a server it is a cache that holds nothing
/// and takes nothing: lookups miss, writes are skipped, and the chunks of a read fail their check.
///
/// A thread of its own pings the server, and joins a new one. Each server has another pool, so a
/// transfer must start with `bind`.
class SharedCache final : public Cache {
 public:
  /// Throws if a server refuses this client, and only logs it if none answers.
  explicit SharedCache(SharedCacheOptions options);
  SharedCache(const SharedCache&) = delete;
  SharedCache& operator=(const SharedCache&) = delete;
  ~SharedCache() override { leave(); }

  /// For a write, or the reads of one lookup: the pool to which their offsets refer. It lasts as
  /// long as they do.
  const PinnedPool& bind(std::span<const LeaseHandle> leases);

  struct State {
    bool connected = false;
    bool pinned = false;
    std::int64_t capacity = 0;
    Stats stats{};
  };
  State state();

  /// `clear` erases nothing, since the chunks are other clients' too. It changes this value, which
  /// is mixed into every key that the server gets.
  [[nodiscard]] std::uint64_t salt() const { return salt_; }
  void set_salt(std::uint64_t salt) { salt_ = salt; }

  Prefix lookup(std::shared_ptr<const Prompt> prompt) override;
  LeaseHandle open_read(LeaseId lookup, std::size_t series, std::int64_t first,
                        std::int64_t end) override;
  /// The server's tiers do not report to its clients.
  LeaseHandle open_write(std::shared_ptr<const Prompt> prompt, OnWritten on_written) override;
  std::int64_t pin(std::shared_ptr<const Prompt> prompt, Seconds time) override;
  /// Throws Error unless a server answers.
  Erasures drop(const DropOrder& order) override {
    return ask_to_drop("drop", options_.socket, order);
  }
  std::optional<Step> next(LeaseId lease, Seconds patience) override;
  bool arrived(LeaseId lease, std::size_t layer, Seconds patience) override;
  std::vector<Extent> allocate(LeaseId lease, std::int64_t first,
                               std::span<const std::uint32_t> sizes) override;
  void shrink(LeaseId lease, std::int64_t end) override;
  Outcome finish(LeaseId lease, std::span<const std::int64_t> failed) override;
  bool flush(const char* operation) override;
  void clear(const char* operation) override;
  void close(const char* operation) override;
  Stats stats() override { return state().stats; }

 private:
  struct Joined;
  struct Entry;
  class Entries;

  std::shared_ptr<Joined> join();
  void keep_joined();
  void leave();
  std::shared_ptr<Joined> current();
  /// Nothing if the call fails. `check` may throw Disconnected for a reply that cannot be right.
  template <class Call, class Check>
  std::optional<typename Call::Reply> ask(Joined* server, const Call& call, const Check& check);
  template <class Call>
  std::optional<typename Call::Reply> ask(Joined* server, const Call& call);
  void lose(Joined& server, const std::string& cause);
  /// Logs it, unless it has just been logged.
  void warn(const std::string& cause);
  protocol::Chunks chunks_of(const Prompt& prompt);
  std::shared_ptr<Entry> transfer(LeaseId lease);
  /// The next step of a transfer that the server has no further part in.
  static Step step_alone(Entry& entry);

  SharedCacheOptions options_;
  std::shared_ptr<Releases> releases_ = std::make_shared<Releases>();
  std::shared_ptr<Entries> entries_;
  std::unique_ptr<PinnedPool> blank_;  // For transfers without a server.
  std::atomic<bool> stop_ = false;
  Seconds silence_{environment::cache_silence()};
  std::atomic<std::int64_t> losses_ = 0;  // Of a server, or of a save for lack of one.
  std::atomic<std::int64_t> reported_losses_ = 0;
  std::atomic<std::uint64_t> salt_ = 0;
  std::atomic<std::int64_t> skipped_ = 0;
  std::mutex mutex_;  // For the next four.
  std::shared_ptr<Joined> current_;
  std::map<std::string, TierStats> tiers_;  // Of the last server, without figures.
  std::string last_warning_;
  Deadline quiet_{Seconds(0)};
  std::thread keeper_;
};

}  // namespace tokenferry::kv
