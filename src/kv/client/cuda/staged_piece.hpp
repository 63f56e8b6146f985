#pragma once

#include <cstddef>
#include <cstdint>

#include "kv/client/page_view.hpp"
#include "record/format.hpp"

// What the host tells the kernels. All pointers are the device's.
namespace tokenferry::kv {

struct StagedRecord {
  record::SealContext context;
  std::uint32_t offset;  ///< Of a load's record in the buffer. A save's kernel finds its own.
  std::uint32_t failed_segments;
};

/// Consecutive records of one layer, side by side in device memory.
struct alignas(record::kUnit) StagedPiece {
  std::byte* buffer;
  const PageView* tensors;
  StagedRecord* records;
  const std::int32_t* page_ids;  ///< [records, chunk_pages]; -1 for a page that is left out.
  /// Pinned, [records]: a save's sizes, or 1 for each record that a load fails to open.
  std::uint32_t* results;
  std::uint32_t record_count;
  std::uint32_t segments;  ///< Of a record.
  std::uint32_t chunk_pages;
  std::uint32_t transfer;  ///< A load's number.
};

/// The state of a loader's ring, in device memory. Pieces and transfers are counted from the
/// loader's start, and the counts wrap.
struct RingState {
  /// Pieces that may be in the ring at once. A warp looks at them all, a lane each.
  static constexpr int kMostPieces = 32;

  // Streams write these two.
  std::uint32_t arrived;  ///< Pieces whose copies have ended.
  std::uint32_t ready;    ///< The latest transfer whose pages may be written.
  /// Pieces that are in their pages, or zeroed. Streams wait for this.
  std::uint32_t opened;

  // The blocks of one launch share the rest, and leave it zero.
  std::uint32_t taken;  ///< The pieces that the launch opens.
  std::uint32_t next_segment;
  std::uint32_t ended_blocks;
  std::uint32_t any_failed;
};

}  // namespace tokenferry::kv
