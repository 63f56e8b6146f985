#pragma once

#include "device/cuda/launcher.hpp"
#include "kv/client/cuda/staged_piece.hpp"

namespace tokenferry::kv {

struct OpenArguments {
  RingState* ring;
  /// Piece n's `StagedPiece` starts table `n % RingState::kMostPieces`.
  const std::byte* tables;
  std::uint32_t table_bytes;
};

struct SealArguments {
  StagedPiece piece;
  record::Form* forms;  ///< Scratch, [records, segments].
};

class RecordKernels {
 public:
  explicit RecordKernels(int device_index);

  /// One launch opens all pieces that have arrived when it starts, if their transfer is ready. It
  /// zeroes the pages of records that fail.
  void open(const OpenArguments& arguments, Stream stream) const;
  /// Two launches turn pages into records, and report their sizes.
  void seal(const SealArguments& arguments, Stream stream) const;

 private:
  device::Launcher launcher_;
};

}  // namespace tokenferry::kv
