#include "kv/client/record_batch.hpp"

#include <algorithm>
#include <tuple>

namespace tokenferry::kv {

Pass::Pass(std::span<RecordBatch> batches) : batches(batches) {
  for (std::size_t number = 0; number < batches.size(); ++number) {
    for (std::size_t layer = 0; layer < batches[number].layout().layers.size(); ++layer)
      items.push_back({&batches[number], layer, number});
  }
  std::ranges::sort(items, {}, [](const Item& item) {
    return std::tuple(item.batch->store_layer(item.layer), item.batch_number, item.layer);
  });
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
    for (const Extent room : context_.cache.allocate(lease_, first_ + chunk, wanted))
      records_[chunk++].push_back(room);
    if (chunk == end()) return;
    if (settle) settle();
    records_ = records_.first(records_.size() - 1);
    context_.cache.shrink(lease_, first_ + chunks());
  }
}

void RecordBatch::add_to(observe::Transfer& account, std::size_t layers) const {
  const auto pages = std::min(std::ssize(pages_.ids), chunks() * layout().chunk_pages);
  if (series() == 0 && layers == layout().layers.size())
    account.tokens += pages * context_.groups.group_of(0).page_tokens.value_or(0);
  for (std::size_t layer = 0; layer < layers; ++layer)
    account.bytes += pages * (layout().layers[layer].raw_bytes / layout().chunk_pages);
  for (const Records& records : records_) {
    for (const Extent extent : std::span(records).first(std::min(layers, records.size())))
      account.stored_bytes += extent.bytes;
  }
}

record::SealContext RecordBatch::seal_context(std::size_t layer, std::int64_t chunk) {
  const record::Subject subject{
      key_in(context_.keys[prompt_chunk(step_, first_ + chunk)], series()),
      static_cast<std::uint32_t>(layer),
      static_cast<std::uint32_t>(layout().layers[layer].raw_bytes)};
  if (direction_ == Direction::save) return context_.seal_contexts.to_write(subject);
  const Extent where = extent(layer, chunk);
  return context_.seal_contexts.to_read(
      subject, {context_.pool.at(where.offset), static_cast<std::size_t>(where.bytes)});
}

}  // namespace tokenferry::kv
