#pragma once

#include "kv/cache/reservation.hpp"
#include "kv/cache/tiers/tiers.hpp"

// What stands behind a lease id.
namespace tokenferry::kv {

/// The parts of the cache that serve one sequence.
struct Access {
  Pool& pool;
  Tiers& tiers;
  std::shared_ptr<Index> index;
  Index::Share* share;  ///< The tenant's, if it has a quota or a reserved share.
  std::shared_ptr<const Sequence> sequence;

  /// More of its chunks than this never fit the pool, however well they pack.
  [[nodiscard]] std::int64_t most_chunks() const {
    return pool.capacity / sequence->format.smallest;
  }
  /// So many fit a spare buffer, however badly they pack.
  [[nodiscard]] std::int64_t spare_chunks() const {
    return pool.spare_bytes / sequence->format.largest;
  }
  /// Tells the client which chunks a step has.
  [[nodiscard]] Step labelled(Step step) const {
    step.series = sequence->series;
    if (sequence->loose())
      step.chunks.assign(sequence->chunks.begin() + step.first,
                         sequence->chunks.begin() + step.end);
    return step;
  }
};

/// The same for a whole prompt.
struct PromptAccess {
  Pool& pool;
  Tiers& tiers;
  std::shared_ptr<Index> index;
  Index::Share* share;
  std::shared_ptr<const Prompt> prompt;

  /// The number of series that are chains.
  [[nodiscard]] std::size_t chains() const {
    return std::ranges::count(prompt->series, 0, &Series::reach);
  }
  /// For the chunks of a chain before `end`.
  [[nodiscard]] Access chain(std::size_t series, std::int64_t end) const;
  [[nodiscard]] Access loose(const Rating& rating, std::vector<std::int64_t> chunks) const;
  /// Of the chunks that a restore at `stop` needs of a loose series.
  [[nodiscard]] Rating rating(std::size_t series, std::int64_t stop, Worth worth) const {
    return {prompt, series, stop - std::min(stop, prompt->series[series].reach), stop, worth};
  }
};

/// The pool and each tier hold a prefix, and a chunk comes from the highest that has it.
struct Lookup {
  Access access;
  std::shared_ptr<const Lease> pooled{};
  Holdings below{};
};

/// A read or a write, which the client drives step by step. `Cache` documents the methods.
class Cursor {
 public:
  virtual ~Cursor() = default;

  virtual std::optional<Step> next(Seconds patience) = 0;
  virtual bool arrived(std::size_t /*layer*/, Seconds /*patience*/) { return true; }
  virtual Reservation& room() { refuse("cache", "only a write's step has room to fill"); }
  virtual Cache::Outcome finish(std::span<const std::int64_t> failed) = 0;
};

std::unique_ptr<Cursor> make_read(std::shared_ptr<const Lookup> found, std::int64_t first,
                                  std::int64_t end);
/// `prefix` leases those of the sequence's first chunks that the pool has, and gets the others.
std::unique_ptr<Cursor> make_write(Access access, std::shared_ptr<Lease> prefix,
                                   Cache::OnWritten on_written);
std::unique_ptr<Cursor> make_prompt_write(PromptAccess access, Cache::OnWritten on_written);

}  // namespace tokenferry::kv
