#pragma once

#include <array>
#include <deque>
#include <functional>

#include "kv/cuda/piece.hpp"
#include "kv/mover.hpp"

namespace tokenferry::kv {

/// Moves records through a ring of buffers in device memory. Copy engines fill the link only with
/// large pieces, so they move whole runs of records, and kernels on a second stream turn those into
/// pages, or make them.
class StagedMover final : public Mover {
 public:
  using PieceKernels = std::function<void(Direction, const Layer&, const Piece&, Stream)>;

  /// Four of these keep the link busy for about 2 ms, while a matrix product holds every SM.
  static constexpr std::int64_t kPieceBytes = std::int64_t{30} << 20;

  StagedMover(const MoverOptions& options, PieceKernels kernels,
              std::int64_t piece_bytes = kPieceBytes);

  void begin(Shipment& shipment, const device::Event& ready) override;
  void move(std::size_t layer, const device::Event& done,
            const std::atomic<bool>& cancelled) override;
  void end(const device::Event& end) override;
  void collect() override;
  [[nodiscard]] std::int64_t staging_bytes() const override { return staging_bytes_; }

 private:
  static constexpr int kBuffers = 4;
  // Pieces that the host may queue ahead of the device: enough to ride out a descheduled thread,
  // few enough that a cancel takes milliseconds.
  static constexpr int kAhead = 16;
  // A saved piece's copy needs its sizes. The host waits for them only after queuing this many more
  // pieces, so that neither stream runs dry.
  static constexpr std::size_t kHeldBack = 2;

  /// Which records a piece has.
  struct Span {
    std::int64_t number;
    std::size_t layer;
    std::int64_t first;
    int records;
  };

  device::Memory stage(std::int64_t bytes);
  [[nodiscard]] int records_in_piece(const Layer& layer) const;
  [[nodiscard]] Piece piece_of(const Span& span) const;
  void load(const Span& span);
  void seal(const Span& span);
  void copy_out_oldest();
  /// Fills in the span's tasks, and returns the copy that takes them to the device.
  device::Copy write_tasks(const Span& span);
  [[nodiscard]] std::vector<device::Copy> record_copies(const Span& span) const;

  Direction direction_;
  device::Backend& backend_;
  const Pool& pool_;
  Seconds timeout_;
  PieceKernels launch_;
  std::int64_t piece_bytes_;
  std::int64_t staging_bytes_ = 0;
  device::Memory ring_;
  device::Memory forms_;
  device::Memory device_tasks_;  // For each buffer.
  device::Memory device_ids_;
  device::Memory host_tasks_;  // For each piece ahead.
  device::Memory host_ids_;
  device::Memory results_;  // Pinned. A load's for each chunk, a save's for each piece ahead.
  device::OwnedStream copies_;
  device::OwnedStream kernels_;
  std::array<device::Event, kAhead> filled_;  // By piece number, as is the next.
  std::array<device::Event, kAhead> emptied_;
  device::Event last_end_;
  std::int64_t pieces_ = 0;
  std::deque<Span> held_back_;
  Shipment* shipment_ = nullptr;
};

}  // namespace tokenferry::kv
