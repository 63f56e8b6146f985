#pragma once

#include <vector>

#include "kv/client/cuda/staged_piece.hpp"
#include "kv/client/mover.hpp"

// What saves and loads on a GPU share. Copy engines fill the link only with large copies, and pages
// are small. So they move *pieces*, runs of whole records, between the pool and device memory, and
// kernels work between there and the pages.
namespace tokenferry::kv {

template <class Item>
Item* items_of(const device::Memory& memory) {
  return reinterpret_cast<Item*>(memory.get());
}

/// The copies between the pool and a piece's buffer.
std::vector<device::Copy> record_copies(const RecordBatch& batch, Piece range, std::byte* buffer);

/// A piece's *table* is its `StagedPiece` and the arrays that it points to, in one copy. Piece n
/// uses the host's table `n % host_tables`, and the device's `n % device_tables`.
class PieceTables {
 public:
  PieceTables(const MoverOptions& options, std::int64_t piece_bytes, int host_tables,
              int device_tables);

  /// In one piece.
  [[nodiscard]] std::int64_t most_records() const { return most_records_; }
  [[nodiscard]] std::int64_t table_bytes() const { return table_bytes_; }
  [[nodiscard]] std::byte* on_device() const { return device_.get(); }
  [[nodiscard]] std::int64_t device_bytes() const { return device_tables_ * table_bytes_; }

  struct Written {
    StagedPiece& piece;  ///< The caller sets `buffer`, `results` and `transfer`.
    device::Copy upload;
    std::span<StagedRecord> records;  ///< The host's.
  };

  Written write(std::int64_t number, RecordBatch& batch, Piece range);

 private:
  int host_tables_;
  int device_tables_;
  std::int64_t most_records_;
  std::int64_t table_bytes_;
  device::Memory host_;
  device::Memory device_;
};

}  // namespace tokenferry::kv
