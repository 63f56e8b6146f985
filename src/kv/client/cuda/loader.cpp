#include "kv/client/cuda/loader.hpp"

#include <algorithm>
#include <memory>

namespace tokenferry::kv {
namespace {

/// Two records at least, so that one can arrive while the other is opened. No more than a whole
/// batch takes.
std::int64_t fit_ring(const MoverOptions& options, std::int64_t wanted) {
  const std::int64_t batch = options.most_chunks * options.layout.largest_chunk;
  return round_up(std::max(std::min(wanted, batch), 2 * options.layout.largest_record), 256);
}

/// Each copy costs some microseconds of the link, so a small ring has fewer pieces.
std::int64_t fit_piece(std::int64_t ring_bytes) {
  return std::clamp(std::int64_t{4} << 20, ring_bytes / 5, ring_bytes / 2);
}

}  // namespace

CudaLoader::CudaLoader(const MoverOptions& options, std::int64_t ring_bytes)
    : backend_(options.backend),
      timeout_(options.timeout),
      kernels_(backend_.device().index),
      ring_bytes_(fit_ring(options, ring_bytes)),
      piece_bytes_(fit_piece(ring_bytes_)),
      tables_(options, piece_bytes_, kAhead, RingState::kMostPieces),
      resealer_(options, std::max(piece_bytes_, options.layout.largest_record)),
      ring_(backend_.allocate(ring_bytes_)),
      state_(backend_.allocate(sizeof(RingState))),
      failed_(backend_.allocate_pinned(std::max<std::int64_t>(
          options.most_chunks * std::int64_t{sizeof(std::uint32_t)}, sizeof(RingState)))),
      copy_stream_(backend_.make_stream()),
      kernel_stream_(backend_.make_stream()),
      event_stream_(backend_.make_stream()),
      ready_(backend_.make_event()),
      last_end_(backend_.make_event()) {
  for (auto& event : arrivals_) event = backend_.make_event();
  for (auto& event : launch_ends_) event = backend_.make_event();
  item_ends_.reserve(options.layout.layers.size());
  // `failed_` has no other use yet.
  const RingState* zeros = std::construct_at(items_of<RingState>(failed_));
  backend_.copy_one({state(), zeros, sizeof(RingState)}, {copy_stream_.get()});
  backend_.finish(Stream{copy_stream_.get()}, timeout_);
}

CudaLoader::~CudaLoader() {
  try {
    backend_.finish(launch_end(1), timeout_);  // Launches with nothing to do still read the state.
  } catch (...) {  // NOLINT(bugprone-empty-catch): a transfer has reported a GPU that is lost.
  }
}

std::int64_t CudaLoader::staging_bytes() const {
  return ring_bytes_ + tables_.device_bytes() + std::int64_t{sizeof(RingState)};
}

void CudaLoader::begin(const Pass& pass, const device::Event& ready) {
  backend_.finish(last_end_, timeout_);  // A transfer that timed out may still be queued.
  pass_ = &pass;
  read_ahead_ = false;
  next_chunk_ = 0;
  item_ends_.clear();
  freed_ = queued_;
  head_ = covered_head_ = 0;
  first_results_.assign(1, 0);
  for (const RecordBatch& batch : pass.batches)
    first_results_.push_back(first_results_.back() + batch.chunks());
  std::fill_n(items_of<std::uint32_t>(failed_), first_results_.back(), 0);
  skip_empty_items();
  // Only kernels touch pages, so the first copies need not wait. Launches of earlier transfers are
  // past their waits, and look at the flag.
  backend_.wait({event_stream_.get()}, ready);
  backend_.signal(&state()->ready, ++transfers_, {event_stream_.get()});
  backend_.record(ready_, {event_stream_.get()});
  backend_.wait({kernel_stream_.get()}, ready_);
}

void CudaLoader::move(std::size_t item, const device::Event& done,
                      const std::atomic<bool>& cancelled) {
  while (item_ends_.size() <= item && !cancelled) queue_piece();
  const std::int64_t pieces = item < item_ends_.size() ? item_ends_[item] : queued_;
  // Under a backlog this saves a launch. The backlog's own launches still open the layer early.
  while (covered_ < pieces && read_ahead_ && item_ends_.size() < pass_->items.size() && !cancelled)
    queue_piece();
  await_opened(pieces, event_stream_);
  backend_.record(done, {event_stream_.get()});
}

void CudaLoader::end(const device::Event& end) {
  await_opened(queued_, event_stream_);
  backend_.record(end, {event_stream_.get()});
  backend_.wait({copy_stream_.get()}, end);  // After an error, a piece may be queued in part.
  backend_.record(end, {copy_stream_.get()});
  last_end_ = end;
}

void CudaLoader::collect() {
  const std::uint32_t* result = items_of<std::uint32_t>(failed_);
  for (RecordBatch& batch : pass_->batches) {
    for (std::int64_t chunk = 0; chunk < batch.chunks(); ++chunk) {
      if (*result++ != 0) batch.fail(chunk);
    }
  }
}

void CudaLoader::skip_empty_items() {
  const auto& items = pass_->items;
  while (item_ends_.size() < items.size() && items[item_ends_.size()].batch->chunks() == 0)
    item_ends_.push_back(queued_);
}

Piece CudaLoader::next_range(const Pass::Item& item, std::int64_t& bytes) {
  const RecordBatch& batch = *item.batch;
  Piece range{item.layer, next_chunk_, 1};
  const auto next_bytes = [&] {
    return batch.extent(range.layer, range.first + range.count).bytes;
  };
  bytes = batch.extent(range.layer, range.first).bytes;
  if ((head_ % ring_bytes_) + bytes > ring_bytes_) head_ = round_up(head_, ring_bytes_);
  const std::int64_t room = std::min(piece_bytes_, ring_bytes_ - (head_ % ring_bytes_));
  const std::int64_t most = std::min(tables_.most_records(), batch.chunks() - range.first);
  for (; range.count < most && bytes + next_bytes() <= room; ++range.count) bytes += next_bytes();
  return range;
}

void CudaLoader::queue_piece() {
  std::int64_t bytes = 0;
  const Pass::Item& item = pass_->items[item_ends_.size()];
  RecordBatch& batch = *item.batch;
  const Piece range = next_range(item, bytes);
  const std::int64_t freed = freed_;
  while (freed_ < queued_ && (queued_ - freed_ >= RingState::kMostPieces ||
                              head_ + bytes > starts_[freed_ % starts_.size()] + ring_bytes_)) {
    ++freed_;
  }
  if (freed_ > freed) await_opened(freed_, copy_stream_);

  const device::Event& arrival = arrivals_[queued_ % kAhead];
  backend_.finish(arrival, timeout_);  // The host's table is free once its last copy has ended.
  auto [piece, upload, records] = tables_.write(queued_, batch, range);
  piece.buffer = ring_.get() + (head_ % ring_bytes_);
  piece.results =
      items_of<std::uint32_t>(failed_) + first_results_[item.batch_number] + range.first;
  piece.transfer = transfers_;
  const Stream stream{copy_stream_.get()};
  std::vector<device::Copy> copies;
  if (Resealer::needed(records)) {
    resealer_.copy(batch, range, records, piece.buffer, stream);
  } else {
    copies = record_copies(batch, range, piece.buffer);
  }
  copies.push_back(upload);
  backend_.copy(copies, stream);
  backend_.signal(&state()->arrived, queued_ + 1, stream);
  starts_[queued_++ % starts_.size()] = head_;
  head_ += bytes;
  backend_.record(arrival, stream);

  next_chunk_ = (range.first + range.count) % batch.chunks();
  if (next_chunk_ == 0) item_ends_.push_back(queued_);
  skip_empty_items();
  // More launches would only lengthen a backlog. One for most of a ring keeps the copies going.
  if (backend_.passed(launch_end(kBacklog)) || 4 * (head_ - covered_head_) >= 3 * ring_bytes_)
    launch();
}

void CudaLoader::launch() {
  const Stream stream{kernel_stream_.get()};
  const device::Event& end = launch_end(kMostLaunches);
  backend_.finish(end, timeout_);
  backend_.wait(stream, arrivals_[(queued_ - 1) % kAhead]);
  kernels_.open({state(), tables_.on_device(), static_cast<std::uint32_t>(tables_.table_bytes())},
                stream);
  backend_.record(end, stream);
  ++launches_;
  covered_ = queued_;
  covered_head_ = head_;
}

void CudaLoader::await_opened(std::int64_t pieces, const device::OwnedStream& stream) {
  if (covered_ < pieces) launch();
  backend_.await(&state()->opened, pieces, {stream.get()});
}

const device::Event& CudaLoader::launch_end(int launches_ago) const {
  return launch_ends_[(launches_ + kMostLaunches - launches_ago) % kMostLaunches];
}

}  // namespace tokenferry::kv
