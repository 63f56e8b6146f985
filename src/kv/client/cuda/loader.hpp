#pragma once

#include <array>

#include "kv/client/cuda/kernels.hpp"
#include "kv/client/cuda/resealer.hpp"
#include "kv/client/cuda/staging.hpp"

namespace tokenferry::kv {

/// Loads through a ring in device memory, and keeps the link busy beside matrix products.
///
/// A product's blocks hold every SM until it ends, whatever a stream's priority, so a stream gets
/// about one kernel in between two products. Each launch therefore opens all pieces that have
/// arrived by then, and nothing waits for a particular launch: the copies wait for room, and the
/// layers' events for their pieces, on the kernel's count of opened pieces. A launch that finds
/// nothing left just ends, perhaps after its transfer has.
///
/// A wait for that count is queued only after a launch that is sure to end it. Otherwise streams
/// that share a hardware queue could deadlock.
class CudaLoader final : public Mover {
 public:
  CudaLoader(const MoverOptions& options, std::int64_t ring_bytes);
  CudaLoader(const CudaLoader&) = delete;
  CudaLoader& operator=(const CudaLoader&) = delete;
  ~CudaLoader() override;

  void begin(const Pass& pass, const device::Event& ready) override;
  void allow_read_ahead() override { read_ahead_ = true; }
  void move(std::size_t item, const device::Event& done,
            const std::atomic<bool>& cancelled) override;
  void end(const device::Event& end) override;
  void collect() override;
  [[nodiscard]] std::int64_t staging_bytes() const override;

 private:
  // Pieces that the host may queue ahead of the copy engine: enough to ride out a descheduled
  // thread, few enough that a cancel takes milliseconds.
  static constexpr int kAhead = 16;
  // With this many launches outstanding, the GPU is not keeping up with one for each piece.
  static constexpr int kBacklog = kAhead + 8;
  static constexpr int kMostLaunches = 64;

  /// Chooses the next piece's records, and moves `head_` to where they fit.
  Piece next_range(const Pass::Item& item, std::int64_t& bytes);
  void skip_empty_items();
  void queue_piece();
  void launch();
  /// Holds `stream` until `pieces` have been opened.
  void await_opened(std::int64_t pieces, const device::OwnedStream& stream);
  [[nodiscard]] const device::Event& launch_end(int launches_ago) const;
  [[nodiscard]] RingState* state() const { return items_of<RingState>(state_); }

  device::Backend& backend_;
  Seconds timeout_;
  RecordKernels kernels_;
  std::int64_t ring_bytes_;
  std::int64_t piece_bytes_;
  PieceTables tables_;
  Resealer resealer_;
  device::Memory ring_;
  device::Memory state_;
  device::Memory failed_;  // Pinned, a word for each chunk.
  device::OwnedStream copy_stream_;
  device::OwnedStream kernel_stream_;
  device::OwnedStream event_stream_;            // Only waits, and records the caller's events.
  std::array<device::Event, kAhead> arrivals_;  // By piece.
  std::array<device::Event, kMostLaunches> launch_ends_;
  device::Event ready_;
  device::Event last_end_;

  // Counts since the loader was made.
  std::uint32_t transfers_ = 0;
  std::int64_t launches_ = 0;
  std::int64_t queued_ = 0;   // Pieces whose copies are queued,
  std::int64_t covered_ = 0;  // that some launch is sure to open,
  std::int64_t freed_ = 0;    // and whose room the next copy may take.

  // Positions in the ring count on, lap after lap.
  std::int64_t head_ = 0;
  std::int64_t covered_head_ = 0;
  std::array<std::int64_t, RingState::kMostPieces> starts_{};  // By piece.

  const Pass* pass_ = nullptr;
  std::vector<std::int64_t> first_results_;  // In `failed_`, by batch.
  bool read_ahead_ = false;
  std::int64_t next_chunk_ = 0;
  std::vector<std::int64_t> item_ends_;  // `queued_` after each item that is wholly queued.
};

}  // namespace tokenferry::kv
