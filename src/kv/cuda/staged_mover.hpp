#pragma once

#include <array>
#include <functional>

#include "kv/cuda/page_kernel.hpp"
#include "kv/mover.hpp"

namespace tokenferry::kv {

/// Moves records through a ring of buffers in device memory. Copy engines fill the link only with
/// large pieces, so they move whole runs of records, and a kernel on a second stream scatters those
/// into pages, or gathers them.
class StagedMover final : public Mover {
 public:
  using PageKernel = std::function<void(const PageArgs&, Stream)>;

  static constexpr std::int64_t kPieceBytes = std::int64_t{24} << 20;

  StagedMover(const MoverOptions& options, PageKernel kernel,
              std::int64_t piece_bytes = kPieceBytes);

  void begin(const PageList& pages, const device::Event& ready) override;
  void move(const Layer& layer, std::span<const std::int64_t> records,
            const std::atomic<bool>& cancelled) override;
  void mark(const device::Event& event) override;

 private:
  static constexpr int kBuffers = 4;
  // Pieces that the host may queue ahead of the device: enough to ride out a descheduled thread,
  // few enough that a cancel takes milliseconds.
  static constexpr int kAhead = 16;

  /// A buffer is filled on one stream and emptied on the other.
  [[nodiscard]] Stream filler() const;
  [[nodiscard]] Stream emptier() const;
  void mark_filled();
  void copy_records(const Layer& layer, std::span<const std::int64_t> records, std::byte* buffer);
  void run_kernels(const Layer& layer, std::int64_t first_chunk, std::int64_t chunks,
                   std::byte* buffer);

  Direction direction_;
  device::Backend& backend_;
  const Pool& pool_;
  Seconds timeout_;
  PageKernel kernel_;
  std::int64_t chunk_pages_;
  std::int64_t piece_bytes_;
  device::Memory ring_;
  device::Memory host_ids_;
  device::Memory device_ids_;
  device::OwnedStream copies_;
  device::OwnedStream kernels_;
  device::Event filled_;
  device::Event last_mark_;
  std::array<device::Event, kAhead> emptied_;  // By piece number.
  std::int64_t pieces_ = 0;
  const PageList* pages_ = nullptr;
};

}  // namespace tokenferry::kv
