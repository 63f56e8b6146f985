#include "kv/hosted/mover.hpp"

#include <openssl/crypto.h>

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "core/secret_memory.hpp"
#include "kv/hosted/plain.hpp"

namespace tokenferry::kv::hosted {
namespace {

// A PCIe 5 link takes 0.7 ms for this much, and a porter far less to queue it. All slots together
// are a power of two, to which PyTorch rounds pinned memory up.
constexpr std::int64_t kSlotBytes = std::int64_t{32} << 20;
constexpr std::int64_t kMostRecords = 1024;

/// At least the largest record, and no more than a small pool or shipment can fill.
std::int64_t fit_slot(const MoverOptions& options) {
  const auto largest =
      std::ranges::max(options.layout.layers, {}, &Layer::largest_record).largest_record;
  auto most = std::min(options.pool.most_chunks(), kMostRecords);
  if (options.most_chunks > 0) most = std::min(most, options.most_chunks);
  return round_up(largest * std::clamp<std::int64_t>(kSlotBytes / largest, 1, most), 256);
}

bool packs(const Layout& layout) {
  return std::ranges::any_of(layout.layers, [](const Layer& layer) {
    return std::ranges::any_of(layer.parts, &PageView::packed);
  });
}

}  // namespace

HostedMover::HostedMover(const MoverOptions& options, std::shared_ptr<Orders> orders, bool direct)
    : direction_(options.direction),
      pool_(options.pool),
      timeout_(options.timeout),
      orders_(std::move(orders)),
      direct_(direct && (direction_ == Direction::load || !packs(options.layout))),
      slot_bytes_(fit_slot(options)),
      coder_(options.pool) {
  Order order(Order::Kind::stage);
  order.piece.bytes = slot_bytes_;
  Answer staged = orders_->run(std::move(order), timeout_);
  buffers_owner_ = std::move(staged.handle);
  buffers_ = reinterpret_cast<std::byte*>(staged.number);  // NOLINT(performance-no-int-to-ptr)
  hide_from_dumps(buffers_, kSlots * slot_bytes_);
}

// The buffers hold KV in the clear, and the framework will give them to someone else.
HostedMover::~HostedMover() {
  if (buffers_used_) OPENSSL_cleanse(buffers_, kSlots * slot_bytes_);
}

void HostedMover::begin(Shipment& shipment, const device::Event& ready) {
  shipment_ = &shipment;
  if (direct_ && direction_ == Direction::save) {
    // All room is found now, since `place` may give some back while a copy is on its way there.
    const auto& layers = shipment.layout().layers;
    for (std::size_t layer = 0; layer < layers.size(); ++layer) {
      const auto bytes = static_cast<std::uint32_t>(layers[layer].largest_record);
      shipment.place(layer, 0, std::vector(shipment.chunks(), bytes));
    }
  }
  if (shipment.chunks() == 0) return;
  begun_ = true;
  Order order(Order::Kind::begin);
  order.ids = shipment.pages().ids;
  order.ready = mark_of(ready).event;
  orders_->run(std::move(order), timeout_);
}

void HostedMover::move(std::size_t layer, const device::Event& done,
                       const std::atomic<bool>& cancelled) {
  const auto& layers = shipment_->layout().layers;
  const std::int64_t most = slot_bytes_ / layers[layer].largest_record;
  // Pieces of one size, since a short one would be gone before the next is queued.
  const auto pieces = std::max<std::int64_t>(1, divide_up(shipment_->chunks(), most));
  const std::int64_t step = divide_up(shipment_->chunks(), pieces);
  for (std::int64_t first = 0; first < shipment_->chunks() && !cancelled; first += step) {
    const Span span{std::exchange(next_slot_, (next_slot_ + 1) % kSlots), layer, first,
                    std::min(first + step, shipment_->chunks()), direct_};
    mark_of(done).event = direction_ == Direction::load ? load(span) : save(span);
  }
  while (layer + 1 == layers.size() && !held_back_.empty() && !cancelled) store_oldest();
}

void HostedMover::end(const device::Event& end) {
  held_back_.clear();
  if (!std::exchange(begun_, false)) return;
  mark_of(end) = {nullptr, orders_, orders_->post(Order(Order::Kind::finish))};
}

Handle HostedMover::load(Span span) {
  for (auto chunk = span.first; span.direct && chunk < span.end; ++chunk) {
    span.direct = is_plain(layer_of(span), shipment_->ticket(span.layer, chunk),
                           pool_.at(shipment_->extent(span.layer, chunk).offset));
  }
  if (!span.direct) {
    reach(span.slot);
    code(span);
  }
  return orders_->run(order_for(span), timeout_).handle;
}

Handle HostedMover::save(Span span) {
  buffers_used_ = buffers_used_ || !span.direct;
  Handle gathered = orders_->run(order_for(span), timeout_).handle;
  held_back_.push_back(span);
  if (held_back_.size() == kSlots) store_oldest();
  return gathered;
}

void HostedMover::store_oldest() {
  const Span span = held_back_.front();
  held_back_.pop_front();
  reach(span.slot);
  if (!span.direct) {
    code(span);
    return;
  }
  for (auto chunk = span.first; chunk < span.end; ++chunk) {
    frame_plain(layer_of(span), shipment_->ticket(span.layer, chunk).identity.header,
                pool_.at(shipment_->extent(span.layer, chunk).offset));
  }
}

void HostedMover::code(const Span& span) {
  buffers_used_ = true;
  const Piece piece = piece_of(span);
  Layer views = layer_of(span);
  for (std::size_t i = 0; i < views.parts.size(); ++i) {
    PageView& view = views.parts[i];
    view.base = buffers_ + (span.slot * slot_bytes_) + piece.parts[i].offset;
    view.page_stride = view.run_bytes = view.page_bytes;
    view.dims = 0;
  }
  PageList pages{std::vector<std::int32_t>(piece.chunks * piece.chunk_pages),
                 span.first * piece.chunk_pages};
  std::iota(pages.ids.begin(), pages.ids.end(), 0);
  // A slot that was half filled would carry an earlier transfer's KV into these pages.
  static const std::atomic<bool> never = false;
  const HostPiece work{
      *shipment_, span.layer, span.first, span.end, views, pages, device::stores_for(piece.bytes),
      never};
  direction_ == Direction::load ? coder_.load(work) : coder_.save(work);
}

void HostedMover::reach(int slot) { orders_->run(Order(Order::Kind::reach, slot), timeout_); }

const Layer& HostedMover::layer_of(const Span& span) const {
  return shipment_->layout().layers[span.layer];
}

Piece HostedMover::piece_of(const Span& span) const {
  const Layer& layer = layer_of(span);
  const std::int64_t chunk_pages = shipment_->layout().chunk_pages;
  Piece piece{.chunks = span.end - span.first,
              .chunk_pages = chunk_pages,
              .first_id = (span.first * chunk_pages) - shipment_->pages().skipped,
              .parts = {}};
  // A direct piece is its records. Any other is all pages of one tensor, then those of the next.
  std::int64_t offset = span.direct ? record::entry_at(layer.segments) : 0;
  for (const PageView& part : layer.parts) {
    piece.parts.push_back(
        {part.base, offset, span.direct ? layer.largest_record : std::int64_t{part.chunk_bytes}});
    offset += (span.direct ? 1 : piece.chunks) * record::whole_units(part.chunk_bytes);
  }
  piece.bytes = span.direct ? piece.chunks * offset : offset;
  return piece;
}

Order HostedMover::order_for(const Span& span) const {
  Order order(direction_ == Direction::load ? Order::Kind::load : Order::Kind::save, span.slot);
  order.piece = piece_of(span);
  for (auto chunk = span.first; span.direct && chunk < span.end;) {
    // Take every record that follows on in the pool, then cut where the pins meet.
    std::int64_t offset = shipment_->extent(span.layer, chunk).offset;
    std::int64_t end = offset;
    while (chunk < span.end && shipment_->extent(span.layer, chunk).offset == end)
      end += shipment_->extent(span.layer, chunk++).bytes;
    while (offset < end) {
      const std::int64_t bytes = std::min(end - offset, pool_.reach(offset));
      order.memory.emplace_back(pool_.at(offset), bytes);
      offset += bytes;
    }
  }
  return order;
}

}  // namespace tokenferry::kv::hosted
