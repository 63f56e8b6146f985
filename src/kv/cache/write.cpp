#include <algorithm>
#include <iterator>
#include <utility>

#include "kv/cache/cursor.hpp"

namespace tokenferry::kv {
namespace {

/// A write's first step fills the pool, and the lower tiers then write from there in the
/// background. What the pool could not take goes down through a spare buffer, a step at a time, and
/// is waited for: until then no lookup would find it.
///
/// Chunks enter the index only when their step is complete, so it never holds half a chunk.
class Write final : public Cursor {
 public:
  Write(Access access, std::shared_ptr<Lease> prefix, Cache::OnWritten on_written)
      : access_(std::move(access)), on_written_(std::move(on_written)), prefix_(std::move(prefix)) {
    for (Level& level : access_.tiers.levels) progress_.push_back({level});
  }

  std::optional<Step> next(Seconds patience) override {
    if (room_) commit();
    if (!begun_) {
      begun_ = has_room(patience);
      if (!begun_) return std::nullopt;
      return step({*access_.index, access_.share}, access_.most_chunks());
    }
    if (!spare_) {
      if (prefix_->size() == all_) return Step{};
      for (const Progress& tier : progress_) {
        if (!tier.level.writer.done(tier.task, patience)) return std::nullopt;
      }
      next_ = wanted();
      if (next_ == all_) return Step{};
      spare_ = std::make_shared<SpareChunks>(access_.pool, Pool::kWriteSpare);
    }
    if (!spare_->turn.granted(patience)) return std::nullopt;
    return step({*spare_->index}, access_.spare_chunks());
  }

  Reservation& room() override { return room_ ? *room_ : Cursor::room(); }

  /// Only the room of a step that is not committed stays, since its client may still be filling it.
  Cache::Outcome finish(std::span<const std::int64_t> /*failed*/) override {
    if (!room_) spare_.reset();
    return {.added = std::exchange(prefix_, nullptr)->size() - held_};
  }

 private:
  /// The buffer is theirs until the last tier has written them.
  struct SpareChunks : Pool::Spare {
    using Spare::Spare;
    std::shared_ptr<Lease> chunks = index->find({}, Use::transfer);
  };

  struct Progress {
    Level& level;
    std::shared_ptr<Tier::Held> held = std::make_shared<Tier::Held>();
    std::int64_t task = 0;  ///< The newest in the level's writer.
  };

  /// Chunks that wait for a lower tier are leased, and their room is worth waiting for.
  bool has_room(Seconds patience) {
    const auto unneeded =
        (access_.pool.capacity / access_.sequence->format.largest) - (all_ - held_);
    return held_ == all_ || access_.index->counts().leased <= unneeded ||
           access_.tiers.await_backlog(patience);
  }

  Step step(Room from, std::int64_t most) {
    const std::int64_t end = std::min(all_, next_ + most);
    room_ = std::make_unique<Reservation>(from, next_, end);
    // The pool may run out of room, which leaves more steps to do if there are tiers.
    const bool last = progress_.empty() || (spare_ && end == all_);
    return access_.labelled({.kind = last ? Step::Kind::last : Step::Kind::partial,
                             .first = next_,
                             .end = end,
                             .spare = spare_ != nullptr});
  }

  void commit() {
    const auto lease = spare_ ? std::shared_ptr<Lease>(spare_, spare_->chunks.get()) : prefix_;
    std::exchange(room_, nullptr)->commit(*lease, access_.sequence->keys, *access_.sequence);
    if (const auto& rating = access_.sequence->rating) access_.index->rate(*rating);
    const PooledChunks source{access_.pool, access_.sequence, lease, spare_ ? next_ : 0};
    spare_.reset();
    next_ = source.end();
    if (all_ == 0) return;
    for (Progress& tier : progress_) tier.task = tier.level.write(source, tier.held, on_written_);
  }

  /// The first chunk that a tier lacks which has all those before `next_`, or else `all_`.
  [[nodiscard]] std::int64_t wanted() const {
    std::int64_t first = all_;
    for (const Progress& tier : progress_) {
      if (const std::int64_t held = tier.held->value_or(-1); held >= next_)
        first = std::min(first, held);
    }
    return first;
  }

  Access access_;
  Cache::OnWritten on_written_;
  std::shared_ptr<Lease> prefix_;
  std::int64_t all_ = std::ssize(access_.sequence->keys);
  std::int64_t held_ = prefix_->size();  // By the pool, at the start.
  std::int64_t next_ = held_;
  bool begun_ = false;
  std::vector<Progress> progress_;
  std::shared_ptr<SpareChunks> spare_;
  std::unique_ptr<Reservation> room_;  // Of the client's step.
};

}  // namespace

std::unique_ptr<Cursor> make_write(Access access, std::shared_ptr<Lease> prefix,
                                   Cache::OnWritten on_written) {
  return std::make_unique<Write>(std::move(access), std::move(prefix), std::move(on_written));
}

}  // namespace tokenferry::kv
