#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/task_queue.hpp"
#include "kv/tiers/tier.hpp"
#include "observe/hooks.hpp"
#include "record/key_ring.hpp"

namespace tokenferry::kv {

/// A tier with its threads.
struct Level {
  Level(const char* name, const Parcels& parcels, const KVStoreOptions& options,
        int reading_threads)
      : parcels(parcels), tally(name, options.log), readers(reading_threads) {}

  const Parcels& parcels;
  Tally tally;
  std::unique_ptr<Tier> tier;
  std::atomic<std::int64_t> sheddings = 0;
  TaskQueue readers;  // After the tier, so that they end before it does.
  TaskQueue writer;
};

/// What the lower tiers hold of a sequence, the highest first.
struct Holdings {
  struct Source {
    Level* level;
    std::shared_ptr<const Holding> holding;
    std::int64_t first;  ///< The levels above hold the chunks before this one.
  };

  /// Tallies and removes chunks that failed their check; they come in order.
  void drop(const std::vector<std::int64_t>& chunks) const;

  std::vector<Source> sources;
  std::int64_t end = 0;
};

/// The disk and the remote tier of a store, of which either may be absent. Any thread may call it.
class Tiers {
 public:
  /// The writes of one save.
  class Writing {
   public:
    /// `promise` is the save's own: an observer that is already stopping waits for no newer one.
    Writing(Tiers& tiers, std::shared_ptr<const std::vector<Key>> keys, std::string tenant,
            observe::Promise promise);
    /// Has each tier write what it lacks of these chunks, in the background.
    void add(const Pooled& source);
    /// Whether the tiers are through with all that was added, within `patience`.
    [[nodiscard]] bool ended(Seconds patience) const;
    /// Once all is written: the first chunk that a tier lacks which has those before `end`, or else
    /// the number of keys.
    [[nodiscard]] std::int64_t wanted(std::int64_t end) const;

   private:
    Tiers& tiers_;
    std::shared_ptr<const std::vector<Key>> keys_;
    std::string tenant_;
    observe::Promise promise_;
    std::shared_ptr<std::vector<std::optional<std::int64_t>>> held_;  // By level.
    std::vector<std::int64_t> tasks_;  // The newest of each level's writer.
  };

  Tiers(const KVStoreOptions& options, const Layout& layout, const record::KeyRing& ring);
  Tiers(const Tiers&) = delete;
  Tiers& operator=(const Tiers&) = delete;
  ~Tiers();

  [[nodiscard]] bool empty() const { return levels_.empty(); }

  /// The pool holds the chunks before `from`.
  Holdings find(std::span<const Key> keys, std::int64_t from);
  /// Whether all writes so far have ended, within `patience`.
  bool written(Seconds patience);
  /// Their writes have kept a save out of the pool for so long. A slow server must not set the pace
  /// of the pool and the disk, so a backlog that has cost a second in all is given up.
  void held_up(Seconds time);
  /// Makes the writes so far durable. False if any chunk was lost since the last call that had
  /// ended when this one began.
  bool flush(const char* operation);
  void clear(const char* operation);
  void close(const char* operation);
  void add_to(KVStoreStats& stats) const;

 private:
  /// Runs `action` on each tier, behind its writes, and waits for that.
  /// False if it failed on any.
  bool behind_writes(const char* operation, void (Tier::*action)());

  Parcels parcels_;
  Seconds timeout_;
  std::atomic<double> held_up_ = 0;  // Seconds since the remote tier last had no backlog.
  std::atomic<std::int64_t> losses_ = 0;
  std::atomic<std::int64_t> reported_losses_ = 0;
  std::unique_ptr<Level> disk_;
  std::unique_ptr<Level> remote_;
  std::vector<Level*> levels_;
};

}  // namespace tokenferry::kv
