#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "kv/client/transfer_context.hpp"
#include "observe/events.hpp"

namespace tokenferry::kv {

enum class Direction : std::uint8_t { save, load };

/// A run of records that one copy moves: one layer of consecutive chunks of a batch.
struct Piece {
  std::size_t layer;
  std::int64_t first;
  std::int64_t count;
};

/// The pages of one transfer. They fill its chunks in order, but a load may leave out pages at the
/// start of the first chunk and the end of the last.
struct PageList {
  std::vector<std::int32_t> ids;
  std::int64_t skipped = 0;  ///< At the start.

  [[nodiscard]] std::int64_t chunks(std::int64_t chunk_pages) const {
    return ids.empty() ? 0 : divide_up(skipped + std::ssize(ids), chunk_pages);
  }
  /// The pages of `count` chunks from `first` on.
  [[nodiscard]] PageList part(std::int64_t first, std::int64_t count,
                              std::int64_t chunk_pages) const;
};

/// The records that a mover moves in one pass: what it asks for, and what it reports. For one
/// thread.
class RecordBatch {
 public:
  /// For the chunks from number `first` of the sequence on, which the methods number from 0. A
  /// save's `records` are still empty.
  RecordBatch(TransferContext& context, Direction direction, PageList pages, std::int64_t first,
              std::span<Records> records)
      : context_(context),
        direction_(direction),
        pages_(std::move(pages)),
        first_(first),
        records_(records) {}

  [[nodiscard]] const Layout& layout() const { return context_.layout; }
  [[nodiscard]] const PinnedPool& pool() const { return context_.pool; }
  [[nodiscard]] bool loading() const { return direction_ == Direction::load; }
  [[nodiscard]] const PageList& pages() const { return pages_; }
  /// A save's number shrinks when `allocate` runs out of room.
  [[nodiscard]] std::int64_t chunks() const { return std::ssize(records_); }
  [[nodiscard]] Extent extent(std::size_t layer, std::int64_t chunk) const {
    return records_[chunk][layer];
  }
  /// Where a piece is in the pool, in as few runs as the pins allow.
  [[nodiscard]] std::vector<Extent> runs(Piece piece) const;

  record::SealContext seal_context(std::size_t layer, std::int64_t chunk);

  /// Finds room for one layer of a save's chunks from `first` on; layers come in order. Where there
  /// is none, it gives up the last chunks and reuses their room. Another thread may take that room,
  /// so `settle` comes first, and must wait for whatever is still being written there.
  void allocate(std::int64_t first, std::span<const std::uint32_t> sizes,
                const std::function<void()>& settle = {});

  /// Adds what the first `layers` layers have moved.
  void add_to(observe::Transfer& account, std::size_t layers) const;

  void fail(std::int64_t chunk) { failed_.insert(chunk); }
  [[nodiscard]] const std::set<std::int64_t>& failed() const { return failed_; }

 private:
  TransferContext& context_;
  Direction direction_;
  PageList pages_;
  std::int64_t first_;
  std::span<Records> records_;
  std::set<std::int64_t> failed_;
};

}  // namespace tokenferry::kv
