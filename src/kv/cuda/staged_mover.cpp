#include "kv/cuda/staged_mover.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "device/key_memory.hpp"

namespace tokenferry::kv {
namespace {

constexpr std::int64_t kWord = sizeof(std::uint32_t);
constexpr std::int64_t kTasksBytes = Piece::kMostRecords * sizeof(Task);

/// At least the largest record, and no more than a small pool can fill.
std::int64_t fit_piece(const MoverOptions& options, std::int64_t wanted) {
  const auto largest =
      std::ranges::max(options.layout.layers, {}, &Layer::largest_record).largest_record;
  const auto most = std::min<std::int64_t>(options.pool.most_chunks(), Piece::kMostRecords);
  return round_up(largest * std::clamp<std::int64_t>(wanted / largest, 1, most), 256);
}

template <class Item>
Item* as(const device::Memory& memory) {
  return reinterpret_cast<Item*>(memory.get());
}

}  // namespace

StagedMover::StagedMover(const MoverOptions& options, PieceKernels kernels,
                         std::int64_t piece_bytes)
    : direction_(options.direction),
      backend_(options.backend),
      pool_(options.pool),
      timeout_(options.timeout),
      launch_(std::move(kernels)),
      piece_bytes_(fit_piece(options, piece_bytes)),
      ring_(stage(kBuffers * piece_bytes_)),
      device_tasks_(stage(kBuffers * kTasksBytes)),
      // No transfer is larger than the pool, so none allocates, which could stall the device.
      device_ids_(stage(pool_.most_chunks() * options.layout.chunk_pages * kWord)),
      host_tasks_(device::allocate_for_keys(backend_, kAhead * kTasksBytes)),
      host_ids_(backend_.allocate_pinned(pool_.most_chunks() * options.layout.chunk_pages * kWord)),
      results_(backend_.allocate_pinned(
          std::max<std::int64_t>(pool_.most_chunks(), kAhead * Piece::kMostRecords) * kWord)),
      copies_(backend_.make_stream()),
      kernels_(backend_.make_stream()),
      last_end_(backend_.make_event()) {
  std::int64_t forms = 1;
  for (const Layer& layer : options.layout.layers) {
    forms = std::max(forms, std::int64_t{records_in_piece(layer)} * layer.segments);
  }
  forms_ = stage(forms * std::int64_t{sizeof(record::Form)});
  for (auto& event : filled_) event = backend_.make_event();
  for (auto& event : emptied_) event = backend_.make_event();
}

device::Memory StagedMover::stage(std::int64_t bytes) {
  staging_bytes_ += bytes;
  return backend_.allocate(bytes);
}

int StagedMover::records_in_piece(const Layer& layer) const {
  return static_cast<int>(
      std::min<std::int64_t>(piece_bytes_ / layer.largest_record, Piece::kMostRecords));
}

void StagedMover::begin(Shipment& shipment, const device::Event& ready) {
  backend_.finish(last_end_, timeout_);  // A transfer that timed out may still be queued.
  shipment_ = &shipment;
  const std::int64_t bytes = std::ssize(shipment.pages().ids) * kWord;
  if (bytes > 0) {
    std::memcpy(host_ids_.get(), shipment.pages().ids.data(), bytes);
    backend_.copy_one({device_ids_.get(), host_ids_.get(), bytes}, {kernels_.get()});
  }
  std::fill_n(as<std::uint32_t>(results_), shipment.chunks(), 0);
  // Only kernels touch pages, so a load's first copies need not wait.
  backend_.wait({kernels_.get()}, ready);
}

void StagedMover::move(std::size_t layer, const device::Event& done,
                       const std::atomic<bool>& cancelled) {
  const auto& layers = shipment_->layout().layers;
  const std::int64_t step = records_in_piece(layers[layer]);
  for (std::int64_t first = 0; first < shipment_->chunks() && !cancelled; first += step) {
    const Span span{pieces_++, layer, first,
                    static_cast<int>(std::min(step, shipment_->chunks() - first))};
    backend_.finish(emptied_[span.number % kAhead], timeout_);
    const Stream filler{direction_ == Direction::load ? copies_.get() : kernels_.get()};
    backend_.wait(filler, emptied_[(span.number + kAhead - kBuffers) % kAhead]);
    direction_ == Direction::load ? load(span) : seal(span);
  }
  backend_.record(done, {kernels_.get()});
  while (layer + 1 == layers.size() && !held_back_.empty() && !cancelled) copy_out_oldest();
}

void StagedMover::load(const Span& span) {
  auto copies = record_copies(span);
  copies.push_back(write_tasks(span));
  backend_.copy(copies, {copies_.get()});
  backend_.record(filled_[span.number % kAhead], {copies_.get()});
  backend_.wait({kernels_.get()}, filled_[span.number % kAhead]);
  launch_(direction_, shipment_->layout().layers[span.layer], piece_of(span), {kernels_.get()});
  backend_.record(emptied_[span.number % kAhead], {kernels_.get()});
}

void StagedMover::seal(const Span& span) {
  backend_.copy_one(write_tasks(span), {kernels_.get()});
  launch_(direction_, shipment_->layout().layers[span.layer], piece_of(span), {kernels_.get()});
  backend_.record(filled_[span.number % kAhead], {kernels_.get()});
  held_back_.push_back(span);
  if (held_back_.size() > kHeldBack) copy_out_oldest();
}

void StagedMover::copy_out_oldest() {
  const Span span = held_back_.front();
  held_back_.pop_front();
  backend_.finish(filled_[span.number % kAhead], timeout_);
  shipment_->place(span.layer, span.first,
                   {piece_of(span).results, static_cast<std::size_t>(span.records)},
                   [this] { backend_.finish(Stream{copies_.get()}, timeout_); });
  backend_.copy(record_copies(span), {copies_.get()});
  backend_.record(emptied_[span.number % kAhead], {copies_.get()});
}

void StagedMover::end(const device::Event& end) {
  held_back_.clear();
  backend_.record(end, {kernels_.get()});
  backend_.wait({copies_.get()}, end);
  backend_.record(end, {copies_.get()});
  last_end_ = end;
}

void StagedMover::collect() {
  for (std::int64_t chunk = 0; direction_ == Direction::load && chunk < shipment_->chunks();
       ++chunk) {
    if (as<std::uint32_t>(results_)[chunk] != 0) shipment_->fail(chunk);
  }
}

Piece StagedMover::piece_of(const Span& span) const {
  const Layout& layout = shipment_->layout();
  const std::int64_t buffer = span.number % kBuffers;
  return {.buffer = ring_.get() + (buffer * piece_bytes_),
          .tasks = as<Task>(device_tasks_) + (buffer * Piece::kMostRecords),
          .records = span.records,
          .segments = layout.layers[span.layer].segments,
          .ids = as<std::int32_t>(device_ids_),
          .id_count = std::ssize(shipment_->pages().ids),
          .first_id = (span.first * layout.chunk_pages) - shipment_->pages().skipped,
          .chunk_pages = layout.chunk_pages,
          .forms = as<record::Form>(forms_),
          .results = as<std::uint32_t>(results_) +
                     (direction_ == Direction::load ? span.first
                                                    : span.number % kAhead * Piece::kMostRecords)};
}

device::Copy StagedMover::write_tasks(const Span& span) {
  Task* tasks = as<Task>(host_tasks_) + (span.number % kAhead * Piece::kMostRecords);
  std::uint32_t offset = 0;  // A save's come from the device.
  for (int i = 0; i < span.records; ++i) {
    tasks[i] = {shipment_->ticket(span.layer, span.first + i), offset, 0};
    if (direction_ == Direction::load)
      offset += shipment_->extent(span.layer, span.first + i).bytes;
  }
  return {piece_of(span).tasks, tasks, span.records * std::int64_t{sizeof(Task)}};
}

std::vector<device::Copy> StagedMover::record_copies(const Span& span) const {
  std::vector<device::Copy> copies;
  std::byte* buffer = piece_of(span).buffer;
  const auto last = std::min(span.first + span.records, shipment_->chunks());
  for (auto chunk = span.first; chunk < last;) {
    // Take every record that follows on in the pool, then cut where the pins meet.
    std::int64_t offset = shipment_->extent(span.layer, chunk).offset;
    std::int64_t end = offset;
    while (chunk < last && shipment_->extent(span.layer, chunk).offset == end)
      end += shipment_->extent(span.layer, chunk++).bytes;
    while (offset < end) {
      const std::int64_t bytes = std::min(end - offset, pool_.reach(offset));
      copies.push_back(direction_ == Direction::load
                           ? device::Copy{buffer, pool_.at(offset), bytes}
                           : device::Copy{pool_.at(offset), buffer, bytes});
      buffer += bytes;
      offset += bytes;
    }
  }
  return copies;
}

}  // namespace tokenferry::kv
