#pragma once

#include <cstddef>
#include <cstdint>

#include "record/format.hpp"

namespace tokenferry::kv {

/// One record of a piece.
struct Task {
  record::Ticket ticket;
  std::uint32_t offset;  ///< In the buffer.
  std::uint32_t failed;
};

/// Consecutive records of one layer, side by side in a buffer of device memory.
struct Piece {
  static constexpr int kMostRecords = 256;

  std::byte* buffer;
  Task* tasks;
  int records;
  std::uint32_t segments;  ///< Of a record.

  const std::int32_t* ids;  ///< Of the whole transfer.
  std::int64_t id_count;
  std::int64_t first_id;  ///< Of the first record's first page; negative if a load skips that page.
  std::int64_t chunk_pages;

  record::Form* forms;  ///< A save's scratch, [records, segments].
  /// For the host, [records]: a save's sizes, or 1 for each record that a load fails to open.
  std::uint32_t* results;
};

}  // namespace tokenferry::kv
