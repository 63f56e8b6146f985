#include "kv/client/cuda/saver.hpp"

#include <algorithm>

namespace tokenferry::kv {
namespace {

/// At least the largest record, and no more than one layer of a batch takes.
std::int64_t fit_buffer(const MoverOptions& options, std::int64_t wanted) {
  const std::int64_t largest = options.layout.largest_record;
  const auto records = std::clamp<std::int64_t>(wanted / largest, 1, options.most_chunks);
  return round_up(records * largest, 256);
}

}  // namespace

CudaSaver::CudaSaver(const MoverOptions& options, std::int64_t staging_bytes)
    : backend_(options.backend),
      timeout_(options.timeout),
      kernels_(backend_.device().index),
      piece_bytes_(fit_buffer(options, staging_bytes / kBuffers)),
      tables_(options, piece_bytes_, kBuffers, 1),
      buffers_(backend_.allocate(kBuffers * piece_bytes_)),
      sizes_(backend_.allocate_pinned(kBuffers * tables_.most_records() *
                                      std::int64_t{sizeof(std::uint32_t)})),
      copy_stream_(backend_.make_stream()),
      kernel_stream_(backend_.make_stream()),
      last_end_(backend_.make_event()) {
  for (const Layer& layer : options.layout.layers) {
    const std::int64_t forms = records_in_piece(layer) * layer.segments;
    forms_bytes_ = std::max(forms_bytes_, forms * std::int64_t{sizeof(record::Form)});
  }
  forms_ = backend_.allocate(forms_bytes_);
  for (auto& event : filled_) event = backend_.make_event();
  for (auto& event : emptied_) event = backend_.make_event();
}

std::int64_t CudaSaver::staging_bytes() const {
  return (kBuffers * piece_bytes_) + tables_.device_bytes() + forms_bytes_;
}

std::int64_t CudaSaver::records_in_piece(const Layer& layer) const {
  return std::min(piece_bytes_ / layer.largest_record, tables_.most_records());
}

std::byte* CudaSaver::buffer_at(int buffer) const {
  return buffers_.get() + (buffer * piece_bytes_);
}

std::uint32_t* CudaSaver::sizes_of(int buffer) const {
  return items_of<std::uint32_t>(sizes_) + (buffer * tables_.most_records());
}

void CudaSaver::begin(const Pass& pass, const device::Event& ready) {
  backend_.finish(last_end_, timeout_);  // A transfer that timed out may still be queued.
  batch_ = &pass.batches.front();
  backend_.wait({kernel_stream_.get()}, ready);
}

void CudaSaver::move(std::size_t layer, const device::Event& done,
                     const std::atomic<bool>& cancelled) {
  const auto& layers = batch_->layout().layers;
  const std::int64_t step = records_in_piece(layers[layer]);
  for (std::int64_t first = 0; first < batch_->chunks() && !cancelled; first += step) {
    seal({layer, first, std::min(step, batch_->chunks() - first)});
    if (sealing_.size() == kBuffers - 1) copy_out_oldest();
  }
  backend_.record(done, {kernel_stream_.get()});
  while (layer + 1 == layers.size() && !sealing_.empty() && !cancelled) copy_out_oldest();
}

void CudaSaver::seal(Piece range) {
  // The host has read the sizes of this buffer's last piece, so its table is free too.
  const int buffer = next_buffer_;
  next_buffer_ = (buffer + 1) % kBuffers;
  auto [piece, upload, records] = tables_.write(buffer, *batch_, range);
  piece.buffer = buffer_at(buffer);
  piece.results = sizes_of(buffer);
  const Stream stream{kernel_stream_.get()};
  backend_.copy_one(upload, stream);
  backend_.wait(stream, emptied_[buffer]);
  kernels_.seal({piece, items_of<record::Form>(forms_)}, stream);
  backend_.record(filled_[buffer], stream);
  sealing_.push_back({buffer, range});
}

void CudaSaver::copy_out_oldest() {
  const auto [buffer, range] = sealing_.front();
  sealing_.pop_front();
  const Stream stream{copy_stream_.get()};
  backend_.finish(filled_[buffer], timeout_);
  batch_->allocate(range.first, {sizes_of(buffer), static_cast<std::size_t>(range.count)},
                   [&] { backend_.finish(stream, timeout_); });
  backend_.copy(record_copies(*batch_, range, buffer_at(buffer)), stream);
  backend_.record(emptied_[buffer], stream);
}

void CudaSaver::end(const device::Event& end) {
  sealing_.clear();
  backend_.record(end, {kernel_stream_.get()});
  backend_.wait({copy_stream_.get()}, end);
  backend_.record(end, {copy_stream_.get()});
  last_end_ = end;
}

}  // namespace tokenferry::kv
