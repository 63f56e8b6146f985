#include "kv/shipment.hpp"

#include <utility>

#include "core/check.hpp"

namespace tokenferry::kv {

Shipment::Shipment(Setting setting, PageList pages, std::span<const Key> keys)
    : setting_(std::move(setting)),
      pages_(std::move(pages)),
      saving_(true),
      keys_(keys.begin(), keys.end()),
      records_(pages_.ids.size() / layout().chunk_pages) {}

Shipment::Shipment(Setting setting, PageList pages, const Lease& lease, std::int64_t first)
    : setting_(std::move(setting)), pages_(std::move(pages)), saving_(false) {
  if (pages_.ids.empty()) return;
  const auto end = first + divide_up(pages_.skipped + std::ssize(pages_.ids), layout().chunk_pages);
  for (auto chunk = first; chunk < end; ++chunk) {
    keys_.push_back(lease.key(chunk));
    records_.push_back(lease.records(chunk));
  }
}

Shipment::~Shipment() {
  if (!saving_) return;
  for (const Records& records : records_) setting_.index.give_back(records);
}

record::Ticket Shipment::ticket(std::size_t layer, std::int64_t chunk) {
  const record::Subject subject{keys_[chunk], static_cast<std::uint32_t>(layer),
                                static_cast<std::uint32_t>(layout().layers[layer].raw_bytes)};
  if (saving_) return setting_.tickets.to_write(subject);
  const Extent where = extent(layer, chunk);
  return setting_.tickets.to_read(
      subject, {setting_.pool.at(where.offset), static_cast<std::size_t>(where.bytes)});
}

void Shipment::place(std::size_t layer, std::int64_t first, std::span<const std::uint32_t> sizes) {
  for (auto chunk = first; chunk < first + std::ssize(sizes) && chunk < chunks();) {
    if (const auto room = setting_.index.reserve(sizes[chunk - first])) {
      records_[chunk].resize(layer + 1);
      records_[chunk++][layer] = *room;
    } else {
      setting_.index.give_back(records_.back());
      records_.pop_back();
    }
  }
}

void Shipment::commit(Lease& prefix) {
  setting_.index.insert(prefix, keys_, std::exchange(records_, {}));
}

void Shipment::report_failures(const Lease& lease, std::int64_t first) const {
  if (failed_.empty()) return;
  setting_.index.drop(lease, first + *failed_.begin());
  std::vector<std::int32_t> pages;
  for (std::int64_t i = 0; i < std::ssize(pages_.ids); ++i) {
    if (failed_.contains((pages_.skipped + i) / layout().chunk_pages))
      pages.push_back(pages_.ids[i]);
  }
  const auto message =
      concat("load: records of ", failed_.size(), " chunks failed their check and were dropped; ",
             pages.size(), " pages hold zeros in those layers");
  throw IntegrityError(message, std::move(pages));
}

}  // namespace tokenferry::kv
