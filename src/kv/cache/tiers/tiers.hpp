#pragma once

#include <list>

#include "core/worker.hpp"
#include "kv/cache/tiers/tier.hpp"

namespace tokenferry::kv {

/// A tier with its threads.
struct Level {
  explicit Level(std::unique_ptr<Tier> opened)
      : tier(std::move(opened)), readers(tier->traits.readers) {}

  /// Has the tier write what it lacks of `source`, in the background. Returns the writer's task.
  std::int64_t write(PooledChunks source, std::shared_ptr<Tier::Held> held,
                     Cache::OnWritten on_written);
  /// Whether all writes so far have ended, within `patience`.
  bool idle(Seconds patience = {}) { return writer.done(writer.newest(), patience); }

  std::unique_ptr<Tier> tier;
  std::atomic<double> held_up = 0;  ///< Seconds that its present backlog has cost saves.
  std::atomic<std::int64_t> sheddings = 0;
  std::atomic<std::int64_t> losses = 0;
  Worker readers;  // After the tier, so that they end before it does.
  Worker writer;
};

/// What the lower tiers hold of a sequence, the highest first.
struct Holdings {
  struct Source {
    Level* level;
    std::shared_ptr<const Holding> holding;
    std::int64_t first;  ///< The levels above hold the chunks before this one.
  };

  /// Counts and removes chunks that failed their check; they come in order.
  void drop(std::span<const std::int64_t> chunks) const;

  std::vector<Source> sources;
  std::int64_t end = 0;
};

/// The levels below the pool, of which there may be none. Any thread may call it.
class Tiers {
 public:
  explicit Tiers(const CacheOptions& options);
  Tiers(const Tiers&) = delete;
  Tiers& operator=(const Tiers&) = delete;
  ~Tiers();

  /// The pool holds the chunks before `from`.
  Holdings find(const Sequence& sequence, std::int64_t from);
  void rate(const Rating& rating) {
    for (const Level& level : levels) level.tier->rate(rating);
  }
  /// For a save that needs the room: whether all writes so far have ended, within `patience`. A
  /// tier that `sheds` gives up a backlog once that has cost saves a second in all.
  bool await_backlog(Seconds patience);
  /// Makes the writes so far durable. False if any chunk was lost since the last call that had
  /// ended when this one began.
  bool flush(const char* operation);
  [[nodiscard]] std::int64_t losses() const;
  void clear(const char* operation);
  /// Behind the writes so far.
  Erasures drop(const DropOrder& order);
  void close(const char* operation) { behind_writes(operation, &Tier::close); }
  [[nodiscard]] std::map<std::string, TierStats> stats() const;

  std::list<Level> levels;

 private:
  /// Runs `action` on each tier, behind its writes, and waits for that. Returns the name of a tier
  /// on which it failed, or null.
  const char* behind_writes(const char* operation, void (Tier::*action)(),
                            bool counts_loss = false);

  Seconds timeout_;
  std::atomic<std::int64_t> reported_losses_ = 0;
};

}  // namespace tokenferry::kv
