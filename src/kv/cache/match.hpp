#pragma once

#include "kv/cache/cursor.hpp"

namespace tokenferry::kv {

/// Loose chunks of a prompt that were looked for, and leases on those that were found.
class LooseChunks {
 public:
  struct Wanted {
    std::size_t series;
    std::int64_t chunk;
  };

  explicit LooseChunks(PromptAccess access)
      : access_(std::move(access)), places_(access_.prompt->series.size()) {}

  /// Asks the pool, and then each tier for what is still missing, once each. All chunks of a series
  /// must be in one call.
  void find(std::vector<Wanted> wanted);
  [[nodiscard]] bool held(std::size_t series, std::int64_t chunk) const;
  [[nodiscard]] bool pooled(std::size_t series, std::int64_t chunk) const;
  /// Those from `first` to `end`, the pool's first and then each tier's, as if they were a prefix.
  [[nodiscard]] std::shared_ptr<const Lookup> select(std::size_t series, std::int64_t first,
                                                     std::int64_t end) const;

 private:
  /// The pool's lease, or a tier's holding.
  struct Source {
    std::shared_ptr<const Lease> pooled{};
    Level* level = nullptr;
    std::shared_ptr<const Holding> holding{};
  };
  struct Place {
    std::int32_t source = -1;
    std::int32_t number = 0;  // In the source.
  };

  /// Notes the source of the chunks that it holds, and takes those out of `wanted`.
  void add(Source source, const std::vector<bool>& held, std::vector<Wanted>& wanted);

  PromptAccess access_;
  std::vector<Source> sources_;
  std::vector<std::vector<Place>> places_;  // By series and chunk.
};

/// What a lookup has found of a prompt, in all series.
class Match {
 public:
  explicit Match(PromptAccess access);

  [[nodiscard]] const PromptAccess& access() const { return access_; }
  /// Without its lease.
  [[nodiscard]] const Cache::Prefix& prefix() const { return prefix_; }
  /// Refuses chunks that were not found.
  [[nodiscard]] std::unique_ptr<Cursor> read(std::size_t series, std::int64_t first,
                                             std::int64_t end) const;

 private:
  void find_stops();
  /// Looks for what the remaining stops need of these series, and keeps those stops that have it.
  void narrow_stops(std::size_t first_series, std::size_t end_series);
  void credit(std::int64_t stop) const;

  PromptAccess access_;
  std::vector<std::shared_ptr<const Lookup>> chains_;
  LooseChunks loose_{access_};
  Cache::Prefix prefix_;
};

}  // namespace tokenferry::kv
