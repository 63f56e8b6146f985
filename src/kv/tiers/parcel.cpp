#include "kv/tiers/parcel.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace tokenferry::kv {
namespace {

struct ParcelHead {
  std::uint64_t check;  // Of the rest of the table.
  std::uint32_t version;
  std::uint32_t key_id;
};
static_assert(sizeof(ParcelHead) == 16 && sizeof(Parcels::Line) == 16);

constexpr std::uint32_t kParcelVersion = 1;

template <class Sum>
Sum sum_of(const Key& key, ByteView bytes) {
  Sum sum{};
  std::memcpy(&sum, record::checksum(key, bytes).data(), sizeof sum);
  return sum;
}

}  // namespace

Parcels::Parcels(const Layout& layout, bool sealed) : sealed_(sealed) {
  for (const Layer& layer : layout.layers)
    bounds_.push_back({record::entry_at(layer.segments), layer.largest_record});
  largest_ = table_bytes() + layout.largest_chunk;
}

std::int64_t Parcels::table_bytes() const {
  return static_cast<std::int64_t>(sizeof(ParcelHead) + (bounds_.size() * sizeof(Line)));
}

std::int64_t Parcels::bytes_of(const Pooled& source, std::int64_t chunk) const {
  std::int64_t bytes = table_bytes();
  for (const Extent extent : source.lease->records(chunk - source.first)) bytes += extent.bytes;
  return bytes;
}

void Parcels::write(const Pooled& source, std::int64_t chunk, std::byte* to) const {
  const Key& key = source.lease->key(chunk - source.first);
  ParcelHead head{0, kParcelVersion, 0};
  std::byte* next_line = to + sizeof head;
  std::byte* next_record = to + table_bytes();
  for (const Extent extent : source.lease->records(chunk - source.first)) {
    const ByteView bytes(next_record, extent.bytes);
    next_record = std::copy_n(source.pool.at(extent.offset), extent.bytes, next_record);
    record::Header header{};
    std::memcpy(&header, bytes.data(), sizeof header);
    head.key_id = std::max(head.key_id, header.key_id);
    Line line{static_cast<std::uint32_t>(extent.bytes), {}};
    if (!sealed_) line.sum = sum_of<decltype(line.sum)>(key, bytes);
    std::memcpy(next_line, &line, sizeof line);
    next_line += sizeof line;
  }
  std::memcpy(to, &head, sizeof head);
  head.check = sum_of<std::uint64_t>(key, {to + sizeof head.check, next_line});
  std::memcpy(to, &head, sizeof head);
}

std::optional<Parcels::Table> Parcels::read_table(const Key& key, ByteView table) const {
  if (std::ssize(table) != table_bytes()) return std::nullopt;
  ParcelHead head{};
  std::memcpy(&head, table.data(), sizeof head);
  if (head.version != kParcelVersion ||
      head.check != sum_of<std::uint64_t>(key, table.subspan(sizeof head.check))) {
    return std::nullopt;
  }
  Table read{head.key_id, std::vector<Line>(bounds_.size())};
  std::memcpy(read.lines.data(), &table[sizeof head], table.size() - sizeof head);
  // Whoever holds the tier can forge the check, and these sizes decide what is copied where.
  const bool allowed = std::ranges::equal(read.lines, bounds_, [](const Line& line, Bounds bounds) {
    return line.bytes % record::kUnit == 0 && std::cmp_greater_equal(line.bytes, bounds.least) &&
           std::cmp_less_equal(line.bytes, bounds.most);
  });
  return allowed ? std::optional(std::move(read)) : std::nullopt;
}

bool Parcels::sound(const Key& key, const Line& line, ByteView record) const {
  return sealed_ || line.sum == sum_of<decltype(line.sum)>(key, record);
}

}  // namespace tokenferry::kv
