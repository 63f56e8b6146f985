#include "kv/shipment.hpp"

#include <algorithm>
#include <utility>

namespace tokenferry::kv {

PageList PageList::part(std::int64_t first, std::int64_t count, std::int64_t chunk_pages) const {
  const auto at = [&](std::int64_t chunk) {
    return ids.begin() +
           std::clamp<std::int64_t>((chunk * chunk_pages) - skipped, 0, std::ssize(ids));
  };
  return {{at(first), at(first + count)}, first == 0 ? skipped : 0};
}

Shipment::Shipment(const Setting& setting, PageList pages, std::span<const Key> keys,
                   Reservation& room)
    : setting_(setting),
      pages_(std::move(pages)),
      keys_(keys),
      records_(room.records()),
      room_(&room) {}

Shipment::Shipment(const Setting& setting, PageList pages, std::span<const Key> keys,
                   const std::vector<Records>& records)
    : setting_(setting), pages_(std::move(pages)), keys_(keys), records_(records) {}

void Shipment::add_to(observe::Transfer& account, std::size_t layers) const {
  const auto pages = std::min(std::ssize(pages_.ids), chunks() * layout().chunk_pages);
  account.tokens += layers == layout().layers.size() ? pages * setting_.page_tokens : 0;
  for (std::size_t layer = 0; layer < layers; ++layer)
    account.bytes += pages * (layout().layers[layer].raw_bytes / layout().chunk_pages);
  for (const Records& records : records_) {
    for (const Extent extent : std::span(records).first(std::min(layers, records.size())))
      account.stored_bytes += extent.bytes;
  }
}

record::Ticket Shipment::ticket(std::size_t layer, std::int64_t chunk) {
  const record::Subject subject{keys_[chunk], static_cast<std::uint32_t>(layer),
                                static_cast<std::uint32_t>(layout().layers[layer].raw_bytes)};
  if (room_ != nullptr) return setting_.tickets.to_write(subject);
  const Extent where = extent(layer, chunk);
  return setting_.tickets.to_read(
      subject, {setting_.pool.at(where.offset), static_cast<std::size_t>(where.bytes)});
}

}  // namespace tokenferry::kv
