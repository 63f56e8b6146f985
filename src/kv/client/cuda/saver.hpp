#pragma once

#include <array>
#include <deque>

#include "kv/client/cuda/kernels.hpp"
#include "kv/client/cuda/staging.hpp"

namespace tokenferry::kv {

/// Saves through three buffers in device memory, which kernels fill and the copy engine empties.
///
/// A record's packed size is known only after a kernel has run. So the host reserves pool space and
/// queues a piece's copy one piece behind the kernels, and neither stream waits for it.
class CudaSaver final : public Mover {
 public:
  CudaSaver(const MoverOptions& options, std::int64_t staging_bytes);

  void begin(const Pass& pass, const device::Event& ready) override;
  void move(std::size_t layer, const device::Event& done,
            const std::atomic<bool>& cancelled) override;
  void end(const device::Event& end) override;
  [[nodiscard]] std::int64_t staging_bytes() const override;

 private:
  static constexpr int kBuffers = 3;

  /// A piece whose kernels are queued, and whose copy is not.
  struct Sealing {
    int buffer;
    Piece range;
  };

  [[nodiscard]] std::int64_t records_in_piece(const Layer& layer) const;
  [[nodiscard]] std::byte* buffer_at(int buffer) const;
  [[nodiscard]] std::uint32_t* sizes_of(int buffer) const;
  void seal(Piece range);
  void copy_out_oldest();

  device::Backend& backend_;
  Seconds timeout_;
  RecordKernels kernels_;
  std::int64_t piece_bytes_;
  PieceTables tables_;
  std::int64_t forms_bytes_ = 0;
  device::Memory buffers_;
  device::Memory forms_;
  device::Memory sizes_;  // Pinned, a word for each buffer and record.
  device::OwnedStream copy_stream_;
  device::OwnedStream kernel_stream_;
  std::array<device::Event, kBuffers> filled_;
  std::array<device::Event, kBuffers> emptied_;
  device::Event last_end_;
  int next_buffer_ = 0;
  std::deque<Sealing> sealing_;
  RecordBatch* batch_ = nullptr;
};

}  // namespace tokenferry::kv
