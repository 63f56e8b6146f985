#include "kv/client/cuda/staging.hpp"

#include <algorithm>
#include <iterator>
#include <memory>

#include "device/key_memory.hpp"

namespace tokenferry::kv {
namespace {

/// Where the arrays of a table start.
struct TableLayout {
  std::int64_t tensors;
  std::int64_t records;
  std::int64_t page_ids;
  std::int64_t end;

  TableLayout(std::int64_t tensor_count, std::int64_t record_count, std::int64_t chunk_pages)
      : tensors(sizeof(StagedPiece)),
        records(round_up(tensors + (tensor_count * std::int64_t{sizeof(PageView)}), record::kUnit)),
        page_ids(records + (record_count * std::int64_t{sizeof(StagedRecord)})),
        end(page_ids + (record_count * chunk_pages * std::int64_t{sizeof(std::int32_t)})) {}
};

/// As many as fill a piece when they are packed, unless they are so small that a table would grow.
std::int64_t records_for(const MoverOptions& options, std::int64_t piece_bytes) {
  constexpr std::int64_t kMostTableBytes = 64 << 10;
  const Layout& layout = options.layout;
  const auto smallest = std::ranges::min(layout.layers, {}, &Layer::largest_record).largest_record;
  const auto filling = divide_up(piece_bytes * 16 / 11, smallest);
  const auto listed = kMostTableBytes / TableLayout(0, 1, layout.chunk_pages).end;
  return std::max<std::int64_t>(1, std::min({filling, listed, options.most_chunks}));
}

std::int64_t table_bytes_for(const Layout& layout, std::int64_t records) {
  std::int64_t tensors = 0;
  for (const Layer& layer : layout.layers) tensors = std::max(tensors, std::ssize(layer.parts));
  return round_up(TableLayout(tensors, records, layout.chunk_pages).end, 256);
}

}  // namespace

std::vector<device::Copy> record_copies(const RecordBatch& batch, Piece range, std::byte* buffer) {
  std::vector<device::Copy> copies;
  for (const auto [offset, bytes] : batch.runs(range)) {
    std::byte* pooled = batch.pool().device_address(offset);
    copies.push_back(batch.loading() ? device::Copy{buffer, pooled, bytes}
                                     : device::Copy{pooled, buffer, bytes});
    buffer += bytes;
  }
  return copies;
}

PieceTables::PieceTables(const MoverOptions& options, std::int64_t piece_bytes, int host_tables,
                         int device_tables)
    : host_tables_(host_tables),
      device_tables_(device_tables),
      most_records_(records_for(options, piece_bytes)),
      table_bytes_(table_bytes_for(options.layout, most_records_)),
      host_(device::allocate_for_keys(options.backend, host_tables * table_bytes_)),
      device_(options.backend.allocate(device_bytes())) {}

PieceTables::Written PieceTables::write(std::int64_t number, RecordBatch& batch, Piece range) {
  const std::int64_t chunk_pages = batch.layout().chunk_pages;
  const Layer& layer = batch.layout().layers[range.layer];
  const TableLayout at(std::ssize(layer.parts), range.count, chunk_pages);
  std::byte* host = host_.get() + (number % host_tables_ * table_bytes_);
  std::byte* device = device_.get() + (number % device_tables_ * table_bytes_);

  std::ranges::copy(layer.parts, reinterpret_cast<PageView*>(host + at.tensors));
  auto* records = reinterpret_cast<StagedRecord*>(host + at.records);
  std::uint32_t offset = 0;
  for (std::int64_t i = 0; i < range.count; ++i) {
    records[i] = {batch.seal_context(range.layer, range.first + i), offset, 0};
    if (batch.loading()) offset += batch.extent(range.layer, range.first + i).bytes;
  }
  const PageList& pages = batch.pages();
  auto* page_ids = reinterpret_cast<std::int32_t*>(host + at.page_ids);
  for (std::int64_t i = 0; i < range.count * chunk_pages; ++i) {
    const std::int64_t index = (range.first * chunk_pages) + i - pages.skipped;
    page_ids[i] = index >= 0 && index < std::ssize(pages.ids) ? pages.ids[index] : -1;
  }

  StagedPiece& piece = *std::construct_at(reinterpret_cast<StagedPiece*>(host));
  piece.tensors = reinterpret_cast<const PageView*>(device + at.tensors);
  piece.records = reinterpret_cast<StagedRecord*>(device + at.records);
  piece.page_ids = reinterpret_cast<const std::int32_t*>(device + at.page_ids);
  piece.record_count = range.count;
  piece.segments = layer.segments;
  piece.chunk_pages = chunk_pages;
  return {piece, {device, host, at.end}, {records, piece.record_count}};
}

}  // namespace tokenferry::kv
