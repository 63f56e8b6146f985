#include "kv/cuda/staged_mover.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

namespace tokenferry::kv {
namespace {

constexpr std::int64_t kIdBytes = sizeof(std::int32_t);

/// At least the largest record, and no more than a small pool can fill.
std::int64_t fit_piece(const MoverOptions& options, std::int64_t wanted) {
  const auto largest =
      std::ranges::max(options.layout.layers, {}, &Layer::record_bytes).record_bytes;
  return largest * std::clamp<std::int64_t>(wanted / largest, 1, options.pool.slots());
}

}  // namespace

StagedMover::StagedMover(const MoverOptions& options, PageKernel kernel, std::int64_t piece_bytes)
    : direction_(options.direction),
      backend_(options.backend),
      pool_(options.pool),
      timeout_(options.timeout),
      kernel_(std::move(kernel)),
      chunk_pages_(options.layout.chunk_pages),
      piece_bytes_(fit_piece(options, piece_bytes)),
      ring_(backend_.allocate(kBuffers * piece_bytes_)),
      // No transfer is larger than the pool, so none allocates, which could stall the device.
      host_ids_(backend_.allocate_pinned(pool_.slots() * chunk_pages_ * kIdBytes)),
      device_ids_(backend_.allocate(pool_.slots() * chunk_pages_ * kIdBytes)),
      copies_(backend_.make_stream()),
      kernels_(backend_.make_stream()),
      filled_(backend_.make_event()) {
  for (auto& event : emptied_) event = backend_.make_event();
}

Stream StagedMover::filler() const {
  return {direction_ == Direction::load ? copies_.get() : kernels_.get()};
}

Stream StagedMover::emptier() const {
  return {direction_ == Direction::load ? kernels_.get() : copies_.get()};
}

void StagedMover::begin(const PageList& pages, const device::Event& ready) {
  // A transfer that timed out may still be queued, with its page ids.
  if (last_mark_) backend_.finish(last_mark_, timeout_);
  pages_ = &pages;
  const std::int64_t bytes = std::ssize(pages.ids) * kIdBytes;
  if (bytes > 0) {
    std::memcpy(host_ids_.get(), pages.ids.data(), bytes);
    backend_.copy_one({device_ids_.get(), host_ids_.get(), bytes}, {kernels_.get()});
  }
  // Only kernels touch pages, so a load's first copies need not wait.
  backend_.wait({kernels_.get()}, ready);
}

void StagedMover::move(const Layer& layer, std::span<const std::int64_t> records,
                       const std::atomic<bool>& cancelled) {
  const std::int64_t step = piece_bytes_ / layer.record_bytes;
  for (std::int64_t first = 0; first < std::ssize(records) && !cancelled;
       first += step, ++pieces_) {
    const auto piece = records.subspan(first, std::min(step, std::ssize(records) - first));
    std::byte* buffer = ring_.get() + (pieces_ % kBuffers * piece_bytes_);
    const device::Event& emptied = emptied_[pieces_ % kAhead];
    backend_.finish(emptied, timeout_);
    backend_.wait(filler(), emptied_[(pieces_ + kAhead - kBuffers) % kAhead]);
    if (direction_ == Direction::load) {
      copy_records(layer, piece, buffer);
    } else {
      run_kernels(layer, first, std::ssize(piece), buffer);
    }
    mark_filled();
    if (direction_ == Direction::load) {
      run_kernels(layer, first, std::ssize(piece), buffer);
    } else {
      copy_records(layer, piece, buffer);
    }
    backend_.record(emptied, emptier());
  }
}

void StagedMover::mark_filled() {
  backend_.record(filled_, filler());
  backend_.wait(emptier(), filled_);
}

void StagedMover::mark(const device::Event& event) {
  mark_filled();  // In case a transfer stopped between the streams, or before its first piece.
  backend_.record(event, emptier());
  last_mark_ = event;
}

void StagedMover::copy_records(const Layer& layer, std::span<const std::int64_t> records,
                               std::byte* buffer) {
  std::vector<device::Copy> copies;
  for (std::size_t next = 0; next < records.size();) {
    // Take every record that follows on in the pool, then cut where the pins meet.
    std::int64_t offset = records[next];
    std::int64_t end = offset;
    for (; next < records.size() && records[next] == end; ++next) end += layer.record_bytes;
    while (offset < end) {
      const std::int64_t bytes = std::min(end - offset, pool_.reach(offset));
      copies.push_back(direction_ == Direction::load
                           ? device::Copy{buffer, pool_.at(offset), bytes}
                           : device::Copy{pool_.at(offset), buffer, bytes});
      buffer += bytes;
      offset += bytes;
    }
  }
  backend_.copy(copies, {copies_.get()});
}

void StagedMover::run_kernels(const Layer& layer, std::int64_t first_chunk, std::int64_t chunks,
                              std::byte* buffer) {
  // Positions count pages from the start of the transfer's first chunk.
  const std::int64_t piece_start = first_chunk * chunk_pages_;
  const std::int64_t begin = std::max(piece_start, pages_->skipped);
  const std::int64_t end =
      std::min(piece_start + (chunks * chunk_pages_), pages_->skipped + std::ssize(pages_->ids));
  for (const PageView& part : layer.parts) {
    kernel_({.direction = direction_,
             .view = part,
             .records = buffer,
             .record_bytes = layer.record_bytes,
             .chunk_pages = static_cast<int>(chunk_pages_),
             .skipped = static_cast<int>(begin - piece_start),
             .ids = reinterpret_cast<const std::int32_t*>(device_ids_.get()) +
                    (begin - pages_->skipped),
             .count = static_cast<int>(end - begin)},
            {kernels_.get()});
  }
}

}  // namespace tokenferry::kv
