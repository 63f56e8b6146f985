#include "kv/client/record_batch.hpp"

#include <algorithm>

namespace tokenferry::kv {

PageList PageList::part(std::int64_t first, std::int64_t count, std::int64_t chunk_pages) const {
  const auto at = [&](std::int64_t chunk) {
    return ids.begin() +
           std::clamp<std::int64_t>((chunk * chunk_pages) - skipped, 0, std::ssize(ids));
  };
  return {{at(first), at(first + count)}, first == 0 ? skipped : 0};
}

std::vector<Extent> RecordBatch::runs(Piece piece) const {
  std::vector<Extent> runs;
  const auto last = std::min(piece.first + piece.count, chunks());
  for (auto chunk = piece.first; chunk < last;) {
    // Take every record that follows on in the pool, then cut where the pins meet.
    std::int64_t offset = extent(piece.layer, chunk).offset;
    std::int64_t end = offset;
    while (chunk < last && extent(piece.layer, chunk).offset == end)
      end += extent(piece.layer, chunk++).bytes;
    for (; offset < end; offset += runs.back().bytes)
      runs.push_back({offset, std::min(end - offset, context_.pool.reach(offset))});
  }
  return runs;
}

void RecordBatch::allocate(std::int64_t first, std::span<const std::uint32_t> sizes,
                           const std::function<void()>& settle) {
  const auto end = [&] { return std::min(first + std::ssize(sizes), chunks()); };
  for (auto chunk = first; chunk < end();) {
    const auto wanted = sizes.subspan(chunk - first, end() - chunk);
    for (const Extent room : context_.cache.allocate(*context_.lease, first_ + chunk, wanted))
      records_[chunk++].push_back(room);
    if (chunk == end()) return;
    if (settle) settle();
    records_ = records_.first(records_.size() - 1);
    context_.cache.shrink(*context_.lease, first_ + chunks());
  }
}

void RecordBatch::add_to(observe::Transfer& account, std::size_t layers) const {
  const auto pages = std::min(std::ssize(pages_.ids), chunks() * layout().chunk_pages);
  account.tokens += layers == layout().layers.size() ? pages * context_.page_tokens : 0;
  for (std::size_t layer = 0; layer < layers; ++layer)
    account.bytes += pages * (layout().layers[layer].raw_bytes / layout().chunk_pages);
  for (const Records& records : records_) {
    for (const Extent extent : std::span(records).first(std::min(layers, records.size())))
      account.stored_bytes += extent.bytes;
  }
}

record::SealContext RecordBatch::seal_context(std::size_t layer, std::int64_t chunk) {
  const record::Subject subject{context_.keys[first_ + chunk], static_cast<std::uint32_t>(layer),
                                static_cast<std::uint32_t>(layout().layers[layer].raw_bytes)};
  if (direction_ == Direction::save) return context_.seal_contexts.to_write(subject);
  const Extent where = extent(layer, chunk);
  return context_.seal_contexts.to_read(
      subject, {context_.pool.at(where.offset), static_cast<std::size_t>(where.bytes)});
}

}  // namespace tokenferry::kv
