#include <algorithm>
#include <deque>
#include <utility>

#include "kv/cache/match.hpp"

namespace tokenferry::kv {
namespace {

/// Interim chunks are written in rounds, of which so many fill the pool. A round can evict the
/// rounds before it, so a long save of them does not push other sequences out.
constexpr std::int64_t kRoundsToFill = 16;

/// Consecutive chunks.
struct ChunkRun {
  std::int64_t first;
  std::int64_t end;
};

std::vector<ChunkRun> runs_of(std::span<const std::int64_t> chunks) {
  std::vector<ChunkRun> runs;
  for (const std::int64_t chunk : chunks) {
    if (runs.empty() || runs.back().end != chunk) runs.push_back({chunk, chunk});
    ++runs.back().end;
  }
  return runs;
}

/// A write of several series, or of loose chunks. It is one write after another: of each chain, of
/// the interim chunks, and of what the last stop needs.
class PromptWrite final : public Cursor {
 public:
  PromptWrite(PromptAccess access, Cache::OnWritten on_written)
      : access_(std::move(access)), on_written_(std::move(on_written)) {}

  std::optional<Step> next(Seconds patience) override {
    if (usable_.empty()) {
      find_usable();
      plan(std::ssize(access_.prompt->keys));
    }
    while (write_ || begin_next()) {
      auto step = write_->next(patience);
      if (!step) return step;
      if (step->kind == Step::Kind::end) {
        end_write();
      } else if (step->first < step->end) {
        step->kind = Step::Kind::partial;
        return step;
      }
    }
    return Step{};
  }

  Reservation& room() override { return write_ ? write_->room() : Cursor::room(); }

  Cache::Outcome finish(std::span<const std::int64_t> /*failed*/) override {
    kept_.clear();
    return {.added = added_ + (write_ ? write_->finish({}).added : 0)};
  }

 private:
  struct Task {
    std::size_t series;
    std::optional<Rating> rating{};  ///< Of loose chunks.
  };

  /// A hit can use a run of chunks that fills a window, or starts the prompt. One that ends the
  /// prompt may yet grow. Any other run needs chunks beside it that are held already.
  void find_usable() {
    const std::vector<Series>& all = access_.prompt->series;
    const std::int64_t chunks = std::ssize(access_.prompt->keys);
    usable_.resize(all.size());
    for (auto series = chains_; series < all.size(); ++series) {
      const auto& given = all[series].given;
      const std::int64_t reach = std::min(all[series].reach, chunks);
      const auto suffices = [&](ChunkRun run) {
        return run.first == 0 || run.end == chunks || run.end - run.first >= reach;
      };
      const auto runs = runs_of(given);
      std::vector<LooseChunks::Wanted> beside;
      std::int64_t next = 0;
      for (const ChunkRun run : runs) {
        if (suffices(run)) continue;
        next = std::max(next, run.end - reach);
        for (; next < std::min(chunks, run.first + reach); ++next) beside.push_back({series, next});
      }
      LooseChunks found(access_);
      found.find(std::move(beside));
      const auto has = [&](std::int64_t chunk) {
        return found.held(series, chunk) || std::ranges::binary_search(given, chunk);
      };
      for (const ChunkRun run : runs) {
        ChunkRun grown = run;
        while (!suffices(grown) && has(grown.first - 1)) --grown.first;
        while (!suffices(grown) && has(grown.end)) ++grown.end;
        for (auto chunk = run.first; suffices(grown) && chunk < run.end; ++chunk)
          usable_[series].push_back(chunk);
      }
    }
  }

  [[nodiscard]] std::span<const std::int64_t> usable(std::size_t series, ChunkRun run) const {
    return {std::ranges::lower_bound(usable_[series], run.first),
            std::ranges::lower_bound(usable_[series], run.end)};
  }

  /// Lists the writes of the chunks before `end`.
  void plan(std::int64_t end) {
    const std::vector<Series>& all = access_.prompt->series;
    end_ = end;
    tasks_.clear();
    kept_.clear();
    for (std::size_t series = 0; series < chains_; ++series) tasks_.push_back({series});
    std::vector<Rating> latest;
    std::int64_t bytes = 1;
    for (auto series = chains_; series < all.size(); ++series) {
      const auto own = usable(series, {0, end});
      if (!own.empty()) latest.push_back(access_.rating(series, own.back() + 1, Worth::latest));
      bytes += all[series].format.largest;
    }
    const std::int64_t room = std::min(
        access_.pool.capacity, access_.share != nullptr ? access_.share->bytes() : INT64_MAX);
    const auto round = std::max<std::int64_t>(1, room / kRoundsToFill / bytes);
    for (std::int64_t first = 0; first < end; first += round) {
      for (const Rating& last : latest) {
        if (first >= last.first) continue;
        const auto own = usable(last.series, {first, std::min(first + round, last.first)});
        if (own.empty()) continue;
        tasks_.push_back({last.series, Rating{access_.prompt, last.series, own.front(),
                                              own.back() + 1, Worth::interim}});
      }
    }
    for (const Rating& last : latest) tasks_.push_back({last.series, last});
  }

  bool begin_next() {
    if (tasks_.empty()) return false;
    const Task task = std::move(tasks_.front());
    tasks_.pop_front();
    std::shared_ptr<Lease> lease;
    Access access =
        task.rating ? begin_loose(*task.rating, lease) : access_.chain(task.series, end_);
    if (!lease) lease = access_.index->find(access.sequence->keys, Use::transfer);
    needed_ = !task.rating || task.rating->worth == Worth::latest;
    if (needed_) kept_.push_back({lease, std::ssize(access.sequence->keys)});
    write_ = make_write(std::move(access), std::move(lease), on_written_);
    return true;
  }

  /// The chunks that the pool has come first, as a write expects.
  Access begin_loose(const Rating& rating, std::shared_ptr<Lease>& lease) const {
    const auto own = usable(rating.series, {rating.first, rating.end});
    std::vector<Key> keys;
    for (const std::int64_t chunk : own)
      keys.push_back(key_in(access_.prompt->keys[chunk], rating.series));
    std::vector<bool> held;
    lease = access_.index->pick(keys, held);
    access_.index->rate(rating);  // So that the chunks that these supersede can make the room.
    std::vector<std::int64_t> chunks;
    for (const bool pooled : {true, false}) {
      for (std::size_t i = 0; i < own.size(); ++i) {
        if (held[i] == pooled) chunks.push_back(own[i]);
      }
    }
    return access_.loose(rating, std::move(chunks));
  }

  /// Without lower tiers, a series that lacks room would leave the others useless. So the write
  /// starts again, with a prefix that should fit in all series.
  void end_write() {
    added_ += std::exchange(write_, nullptr)->finish({}).added;
    if (!needed_ || !access_.tiers.levels.empty() ||
        kept_.back().lease->size() == kept_.back().wanted) {
      return;
    }
    const std::int64_t end = fitting_stop();
    end > 0 ? plan(end) : tasks_.clear();
  }

  /// The last stop before `end_` whose chunks take no more room than this write has got, or 0.
  [[nodiscard]] std::int64_t fitting_stop() const {
    const std::vector<Series>& all = access_.prompt->series;
    std::int64_t room = 0;
    std::vector<std::int64_t> chunk_bytes;
    chunk_bytes.reserve(all.size());
    for (const Series& series : all) chunk_bytes.push_back(series.format.largest);
    for (std::size_t i = 0; i < kept_.size(); ++i) {
      const Lease& lease = *kept_[i].lease;
      std::int64_t bytes = 0;
      for (std::int64_t chunk = 0; chunk < lease.size(); ++chunk)
        bytes += bytes_of(lease.records(chunk));
      if (i < chains_ && bytes > 0) chunk_bytes[i] = divide_up(bytes, lease.size());
      room += bytes;
    }
    for (auto stop = end_ - 1; stop > 0; --stop) {
      std::int64_t bytes = 0;
      bool given = true;
      for (std::size_t series = 0; series < all.size(); ++series) {
        const std::int64_t count = series < chains_ ? stop : std::min(stop, all[series].reach);
        bytes += count * chunk_bytes[series];
        given &= series < chains_ || std::ssize(usable(series, {stop - count, stop})) == count;
      }
      if (given && bytes <= room) return stop;
    }
    return 0;
  }

  /// What the last stop needs stays leased, so that one series does not evict another.
  struct Kept {
    std::shared_ptr<const Lease> lease;
    std::int64_t wanted;
  };

  PromptAccess access_;
  Cache::OnWritten on_written_;
  std::size_t chains_ = access_.chains();
  std::vector<std::vector<std::int64_t>> usable_;  // The loose chunks to write, by series.
  std::int64_t end_ = 0;
  std::deque<Task> tasks_;
  std::vector<Kept> kept_;
  std::unique_ptr<Cursor> write_;
  bool needed_ = false;  // Whether that is one of `kept_`.
  std::int64_t added_ = 0;
};

}  // namespace

std::unique_ptr<Cursor> make_prompt_write(PromptAccess access, Cache::OnWritten on_written) {
  if (access.prompt->series.size() > 1 || access.chains() == 0)
    return std::make_unique<PromptWrite>(std::move(access), std::move(on_written));
  Access chain = access.chain(0, std::ssize(access.prompt->keys));
  auto prefix = access.index->find(chain.sequence->keys, Use::transfer);
  return make_write(std::move(chain), std::move(prefix), std::move(on_written));
}

}  // namespace tokenferry::kv
