#include <algorithm>
#include <array>
#include <utility>

#include "kv/cache/cursor.hpp"
#include "kv/cache/tiers/fetch.hpp"

namespace tokenferry::kv {
namespace {

/// A read has one step if the pool holds all of its chunks. Otherwise it has, in this order:
///
/// 1. Steps through the spare buffers, for the chunks that the pool has no room for. They come
///    first, so that the model can follow the main step layer by layer.
/// 2. The main step, with the chunks that are in the pool and those that are being read into it.
/// 3. A check of the gap between the pool's prefix and the first chunk, if that was read too.
class Read final : public Cursor {
 public:
  Read(std::shared_ptr<const Lookup> found, std::int64_t first, std::int64_t end)
      : found_(std::move(found)), access_(found_->access), first_(first), end_(end) {}

  std::optional<Step> next(Seconds patience) override {
    if (pooled_ == nullptr) begin();
    if (tables_ && !main_ && !reserve(patience)) return std::nullopt;
    if (std::exchange(current_, nullptr) != nullptr && !main_given_) {
      spares_[spare_].reset();
      spare_ = 1 - spare_;
    }
    if (spares_[spare_] || unstarted_ < end_) return spare_step(patience);
    if (!std::exchange(main_given_, true)) return main_step();
    if (main_) main_->stop();
    if (gap_ && gap_->room.end() > pooled_chunks_ && !std::exchange(gap_given_, true))
      return step_of(*gap_, Step::Kind::check);
    complete_ = true;
    return Step{};
  }

  bool arrived(std::size_t layer, Seconds patience) override {
    return current_ == nullptr || current_->arrived(layer, patience);
  }

  Cache::Outcome finish(std::span<const std::int64_t> failed) override {
    Cache::Outcome outcome;
    if (main_) {
      outcome.tier_bytes = tables_->tier_bytes();
      // An outage, or a server's eviction, is no sign that anyone has changed data.
      outcome.unavailable = std::ranges::none_of(failed, [&](std::int64_t chunk) {
        return chunk >= first_ && (chunk < first_from_tier_ || tables_->delivered(chunk));
      });
      if (complete_ && keeps_) keep(failed.empty() ? end_ : failed.front());
    }
    spares_ = {};
    main_.reset();
    gap_.reset();
    for (const std::int64_t chunk : failed) {
      if (chunk < pooled_chunks_) access_.index->drop(*pooled_, chunk);
    }
    if (const auto& rating = access_.sequence->rating) {
      access_.index->rate(*rating);
      access_.tiers.rate(*rating);
    }
    found_->below.drop({std::ranges::lower_bound(failed, pooled_chunks_), failed.end()});
    return outcome;
  }

 private:
  struct SpareFetch : Pool::Spare {
    using Spare::Spare;
    std::unique_ptr<Fetch> fetch;  ///< Null until the turn is granted.
  };

  /// The pool keeps a chunk only behind its prefix. Where the read starts beyond what the pool has,
  /// the gap is read too, unless that would more than double the reading. A read that can leave
  /// nothing in the pool takes no room there.
  void begin() {
    pooled_ = found_->pooled.get();
    if (end_ > std::max(first_, pooled_->size())) {
      // An earlier read may have brought more into the pool since the lookup.
      prefix_ = access_.index->find(keys(end_), transfer_of(*access_.sequence));
      if (prefix_->size() >= pooled_->size()) pooled_ = prefix_.get();
    }
    pooled_chunks_ = pooled_->size();
    first_from_tier_ = std::clamp(pooled_chunks_, first_, end_);
    if (first_from_tier_ == end_) return;
    keeps_ =
        pooled_ == prefix_.get() && first_from_tier_ - pooled_chunks_ <= end_ - first_from_tier_;
    tables_ = ChunkTables::read(found_->below, access_.sequence, first_from_tier_, end_);
    gap_tables_ = ChunkTables::read(found_->below, access_.sequence,
                                    keeps_ ? pooled_chunks_ : first_from_tier_, first_from_tier_);
  }

  /// Takes room in the pool. False if the records' sizes are not known within `patience`.
  bool reserve(Seconds patience) {
    if (!tables_->arrivals.complete(0, patience) || !gap_tables_->arrivals.complete(0, patience))
      return false;
    const Room room{*access_.index, access_.share};
    const std::int64_t fitting = std::clamp(access_.most_chunks(), pooled_chunks_, end_);
    gap_ = std::make_unique<Fetch>(gap_tables_, access_.pool, room, pooled_chunks_,
                                   keeps_ ? std::min(first_from_tier_, fitting) : pooled_chunks_);
    const bool follows = keeps_ && gap_->room.end() == first_from_tier_;
    main_ =
        std::make_unique<Fetch>(tables_, access_.pool, room, first_from_tier_,
                                follows ? std::max(first_from_tier_, fitting) : first_from_tier_);
    unstarted_ = main_->room.end();
    return true;
  }

  /// One spare buffer is read into while the client moves the other, unless another read wants it.
  /// A read waits for a buffer only while it holds neither, so two reads cannot deadlock.
  std::optional<Step> spare_step(Seconds patience) {
    if (!fill_spare(spare_, patience)) return std::nullopt;
    if (unstarted_ == end_) {
      main_->start();
    } else if (!fill_spare(1 - spare_, {})) {
      spares_[1 - spare_].reset();
    }
    return step_of(*spares_[spare_]->fetch, Step::Kind::partial);
  }

  /// Asks for a spare buffer, and starts to fill it. False if it is not granted within `patience`.
  bool fill_spare(int number, Seconds patience) {
    auto& spare = spares_[number];
    if (!spare) spare = std::make_unique<SpareFetch>(access_.pool, number);
    if (spare->fetch) return true;
    if (!spare->turn.granted(patience)) return false;
    spare->fetch = std::make_unique<Fetch>(tables_, access_.pool, Room{*spare->index}, unstarted_,
                                           std::min(end_, unstarted_ + access_.spare_chunks()));
    spare->fetch->start();
    unstarted_ = spare->fetch->room.end();
    return true;
  }

  Step main_step() {
    Step step = main_ ? step_of(*main_, Step::Kind::last) : Step{Step::Kind::last, first_, end_};
    step.first = first_;
    step.records.insert(step.records.begin(), first_from_tier_ - first_, {});
    for (auto chunk = first_; chunk < first_from_tier_; ++chunk)
      step.records[chunk - first_] = pooled_->records(chunk);
    return access_.labelled(std::move(step));
  }

  Step step_of(Fetch& fetch, Step::Kind kind) {
    fetch.start();
    current_ = &fetch;
    return access_.labelled(
        {kind, fetch.room.first(), fetch.room.end(), fetch.room.records(), true});
  }

  /// Leaves in the pool the chunks before `end` that were read into it.
  void keep(std::int64_t end) {
    for (Fetch* part : {gap_.get(), main_.get()}) {
      part->stop();
      part->room.shrink(end);
      if (prefix_->size() == part->room.first())
        part->room.commit(*prefix_, keys(part->room.end()), *access_.sequence);
    }
  }

  [[nodiscard]] std::span<const Key> keys(std::int64_t end) const {
    return std::span(access_.sequence->keys).first(end);
  }

  std::shared_ptr<const Lookup> found_;
  const Access& access_;
  std::int64_t first_;
  std::int64_t end_;
  std::shared_ptr<Lease> prefix_;
  const Lease* pooled_ = nullptr;     // The longer of the lookup's lease and `prefix_`.
  std::int64_t pooled_chunks_ = 0;    // Its size at the start.
  std::int64_t first_from_tier_ = 0;  // The first wanted chunk that must come from a lower tier.
  std::int64_t unstarted_ = end_;     // The first chunk that still needs a spare buffer.
  bool keeps_ = false;
  std::shared_ptr<ChunkTables> tables_;
  std::shared_ptr<ChunkTables> gap_tables_;
  std::unique_ptr<Fetch> gap_;
  std::unique_ptr<Fetch> main_;
  std::array<std::unique_ptr<SpareFetch>, 2> spares_;
  int spare_ = 0;                   // The buffer whose turn it is to be moved.
  const Fetch* current_ = nullptr;  // Behind the client's step.
  bool main_given_ = false;
  bool gap_given_ = false;
  bool complete_ = false;
};

}  // namespace

std::unique_ptr<Cursor> make_read(std::shared_ptr<const Lookup> found, std::int64_t first,
                                  std::int64_t end) {
  return std::make_unique<Read>(std::move(found), first, end);
}

}  // namespace tokenferry::kv
