#include "kv/client/torch/mover.hpp"

#include <openssl/crypto.h>

#include <algorithm>
#include <iterator>
#include <numeric>
#include <ranges>
#include <utility>

#include "core/secret_memory.hpp"
#include "kv/client/torch/plain.hpp"

namespace tokenferry::kv::torch {
namespace {

// A PCIe 5 link takes 0.7 ms for this much, and a worker far less to queue it. All slots together
// are a power of two, to which PyTorch rounds pinned memory up.
constexpr std::int64_t kSlotBytes = std::int64_t{32} << 20;
constexpr std::int64_t kMostRecords = 1024;

/// At least the largest record, and no more than a small pool or batch can fill.
std::int64_t fit_slot(const MoverOptions& options) {
  const std::int64_t largest = options.layout.largest_record;
  const std::int64_t most = std::min(options.most_chunks, kMostRecords);
  return round_up(largest * std::clamp<std::int64_t>(kSlotBytes / largest, 1, most), 256);
}

bool packs(const Layout& layout) {
  return std::ranges::any_of(layout.layers, [](const Layer& layer) {
    return std::ranges::any_of(layer.parts, &PageView::packed);
  });
}

}  // namespace

TorchMover::TorchMover(const MoverOptions& options, std::shared_ptr<DeviceQueue> queue, bool direct)
    : timeout_(options.timeout),
      queue_(std::move(queue)),
      direct_(direct && (options.direction == Direction::load || !packs(options.layout))),
      slot_bytes_(fit_slot(options)) {
  const auto stage = std::make_shared<DeviceRequest>(DeviceRequest::Kind::stage);
  stage->layout.bytes = slot_bytes_;
  buffers_owner_ = std::move(queue_->run(stage, timeout_)->handle);
  buffers_ = reinterpret_cast<std::byte*>(stage->number);  // NOLINT(performance-no-int-to-ptr)
  hide_from_dumps(buffers_, kSlots * slot_bytes_);
}

// The buffers hold KV in the clear, and the framework will give them to someone else.
TorchMover::~TorchMover() {
  if (buffers_used_) OPENSSL_cleanse(buffers_, kSlots * slot_bytes_);
}

void TorchMover::begin(const Pass& pass, const device::Event& ready) {
  pass_ = &pass;
  if (RecordBatch& batch = pass.batches.front(); direct_ && !batch.loading()) {
    // All room is found now, since `allocate` may give some back while a copy is on its way there.
    for (const Layer& layer : batch.layout().layers)
      batch.allocate(0,
                     std::vector(batch.chunks(), static_cast<std::uint32_t>(layer.largest_record)));
  }
  if (std::ranges::max(pass.batches | std::views::transform(&RecordBatch::chunks)) == 0) return;
  begun_ = true;
  const auto request = std::make_shared<DeviceRequest>(DeviceRequest::Kind::begin);
  first_ids_.clear();
  for (const RecordBatch& batch : pass.batches) {
    first_ids_.push_back(std::ssize(request->ids));
    request->ids.insert(request->ids.end(), batch.pages().ids.begin(), batch.pages().ids.end());
  }
  request->ready = mark_of(ready).event;
  queue_->run(request, timeout_);
}

void TorchMover::move(std::size_t item, const device::Event& done,
                      const std::atomic<bool>& cancelled) {
  batch_ = pass_->items[item].batch;
  if (batch_->chunks() > 0) first_id_ = first_ids_[pass_->items[item].batch_number];
  const std::size_t layer = pass_->items[item].layer;
  const auto& layers = batch_->layout().layers;
  const std::int64_t most = slot_bytes_ / layers[layer].largest_record;
  // Pieces of one size, since a short one would be gone before the next is queued.
  const auto pieces = std::max<std::int64_t>(1, divide_up(batch_->chunks(), most));
  const std::int64_t step = divide_up(batch_->chunks(), pieces);
  for (std::int64_t first = 0; first < batch_->chunks() && !cancelled; first += step) {
    const SlotPiece piece{{layer, first, std::min(step, batch_->chunks() - first)},
                          std::exchange(next_slot_, (next_slot_ + 1) % kSlots),
                          direct_};
    mark_of(done).event = batch_->loading() ? load(piece) : save(piece);
  }
  while (layer + 1 == layers.size() && !held_back_.empty() && !cancelled) store_oldest();
}

void TorchMover::end(const device::Event& end) {
  held_back_.clear();
  if (!std::exchange(begun_, false)) return;
  mark_of(end) = {nullptr, std::make_shared<DeviceRequest>(DeviceRequest::Kind::finish)};
  queue_->post(mark_of(end).finish);
}

Handle TorchMover::load(SlotPiece piece) {
  for (auto chunk = piece.first; piece.direct && chunk < piece.first + piece.count; ++chunk) {
    piece.direct = is_plain(layer_of(piece), batch_->seal_context(piece.layer, chunk),
                            batch_->pool().at(batch_->extent(piece.layer, chunk).offset));
  }
  if (!piece.direct) {
    reach(piece.slot);
    code(piece);
  }
  return queue_->run(request_for(piece), timeout_)->handle;
}

Handle TorchMover::save(SlotPiece piece) {
  buffers_used_ = buffers_used_ || !piece.direct;
  Handle gathered = queue_->run(request_for(piece), timeout_)->handle;
  held_back_.push_back(piece);
  if (held_back_.size() == kSlots) store_oldest();
  return gathered;
}

void TorchMover::store_oldest() {
  const SlotPiece piece = held_back_.front();
  held_back_.pop_front();
  reach(piece.slot);
  if (!piece.direct) {
    code(piece);
    return;
  }
  for (auto chunk = piece.first; chunk < piece.first + piece.count; ++chunk) {
    frame_plain(layer_of(piece), batch_->seal_context(piece.layer, chunk).identity.header,
                batch_->pool().at(batch_->extent(piece.layer, chunk).offset));
  }
}

void TorchMover::code(const SlotPiece& piece) {
  buffers_used_ = true;
  const SlotLayout layout = layout_of(piece);
  Layer views = layer_of(piece);
  for (std::size_t i = 0; i < views.parts.size(); ++i) {
    PageView& view = views.parts[i];
    view.base = buffers_ + (piece.slot * slot_bytes_) + layout.parts[i].offset;
    view.page_stride = view.run_bytes = view.page_bytes;
    view.dims = 0;
  }
  PageList pages{std::vector<std::int32_t>(layout.chunks * layout.chunk_pages),
                 piece.first * layout.chunk_pages};
  std::iota(pages.ids.begin(), pages.ids.end(), 0);
  // A slot that was half filled would carry an earlier transfer's KV into these pages.
  static const std::atomic<bool> never = false;
  const HostTask work{*batch_,
                      piece.layer,
                      piece.first,
                      piece.first + piece.count,
                      views,
                      pages,
                      device::stores_for(layout.bytes),
                      never};
  batch_->loading() ? coder_.load(work) : coder_.save(work);
}

void TorchMover::reach(int slot) {
  queue_->run(std::make_shared<DeviceRequest>(DeviceRequest::Kind::reach, slot), timeout_);
}

const Layer& TorchMover::layer_of(const SlotPiece& piece) const {
  return batch_->layout().layers[piece.layer];
}

SlotLayout TorchMover::layout_of(const SlotPiece& piece) const {
  const Layer& layer = layer_of(piece);
  const std::int64_t chunk_pages = batch_->layout().chunk_pages;
  const PageList& pages = batch_->pages();
  const std::int64_t first = (piece.first * chunk_pages) - pages.skipped;
  const std::int64_t end = std::min(first + (piece.count * chunk_pages), std::ssize(pages.ids));
  SlotLayout layout{.chunks = piece.count,
                    .chunk_pages = chunk_pages,
                    .first_id = first_id_ + std::max<std::int64_t>(first, 0),
                    .end_id = first_id_ + end,
                    .skipped = std::max<std::int64_t>(-first, 0),
                    .parts = {}};
  // A direct piece is its records. Any other is all pages of one tensor, then those of the next.
  std::int64_t offset = piece.direct ? record::entry_at(layer.segments) : 0;
  for (const PageView& part : layer.parts) {
    layout.parts.push_back(
        {part.base, offset, piece.direct ? layer.largest_record : std::int64_t{part.chunk_bytes}});
    offset += (piece.direct ? 1 : layout.chunks) * record::whole_units(part.chunk_bytes);
  }
  layout.bytes = piece.direct ? layout.chunks * offset : offset;
  return layout;
}

std::shared_ptr<DeviceRequest> TorchMover::request_for(const SlotPiece& piece) const {
  auto request = std::make_shared<DeviceRequest>(
      batch_->loading() ? DeviceRequest::Kind::load : DeviceRequest::Kind::save, piece.slot);
  request->layout = layout_of(piece);
  if (!piece.direct) return request;
  for (const Extent run : batch_->runs(piece))
    request->memory.emplace_back(batch_->pool().at(run.offset), run.bytes);
  return request;
}

}  // namespace tokenferry::kv::torch
