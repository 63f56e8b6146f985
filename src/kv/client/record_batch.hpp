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

/// Chunks of one series that a mover moves: what it asks for, and what it reports. For one thread.
class RecordBatch {
 public:
  /// For the chunks from `first` on of the step of a read or a write, which the methods number from
  /// 0. A save's records are still empty.
  RecordBatch(TransferContext& context, Direction direction, LeaseId lease, Step& step,
              std::int64_t first, std::int64_t count, PageList pages)
      : context_(context),
        direction_(direction),
        lease_(lease),
        step_(step),
        pages_(std::move(pages)),
        first_(first),
        records_(std::span(step.records).subspan(first - step.first, count)) {}

  [[nodiscard]] std::size_t series() const { return step_.series; }
  [[nodiscard]] const Layout& layout() const { return context_.groups.series()[series()].layout; }
  /// A layer's index among all of the store's.
  [[nodiscard]] std::size_t store_layer(std::size_t layer) const {
    return context_.groups.group_of(series()).layers[layer];
  }
  /// Whether a lower tier may still be filling the records.
  [[nodiscard]] bool arriving() const { return step_.arriving; }
  /// Whether that layer's records are in the pool, within `patience`.
  [[nodiscard]] bool arrived(std::size_t layer, Seconds patience) const {
    return !arriving() || context_.cache.arrived(lease_, layer, patience);
  }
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

  void fail(std::int64_t chunk) { failed_.insert(first_ + chunk); }
  /// By the numbers of the step.
  [[nodiscard]] const std::set<std::int64_t>& failed() const { return failed_; }

 private:
  TransferContext& context_;
  Direction direction_;
  LeaseId lease_;
  const Step& step_;
  PageList pages_;
  std::int64_t first_;
  std::span<Records> records_;
  std::set<std::int64_t> failed_;
};

/// The number in the prompt of a step's chunk.
inline std::int64_t prompt_chunk(const Step& step, std::int64_t chunk) {
  return step.chunks.empty() ? chunk : step.chunks[chunk - step.first];
}

/// What a mover moves at one turn: the layers of some batches, in the order of the store's layers.
/// A save has one batch.
struct Pass {
  struct Item {
    RecordBatch* batch;
    std::size_t layer;  ///< In the batch.
    std::size_t batch_number;
  };

  explicit Pass(std::span<RecordBatch> batches);

  std::span<RecordBatch> batches;
  std::vector<Item> items;
};

}  // namespace tokenferry::kv
