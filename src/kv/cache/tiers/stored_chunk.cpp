#include "kv/cache/tiers/stored_chunk.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "record/format.hpp"

namespace tokenferry::kv::stored_chunk {
namespace {

struct Head {
  std::uint64_t check;  // Of the rest of the table.
  std::uint8_t version;
  std::array<std::byte, 3> tenant_check;  // Zeros before version 3.
  std::uint32_t key_id;
};
static_assert(sizeof(Head) == 16);

constexpr std::uint8_t kVersion = 3;
constexpr std::size_t kLineBytes = 16;
/// From version 2 on, the tenant takes the end of the first line.
constexpr std::size_t kTenantAt = kNamingBytes - sizeof(Pseudonym);

template <class Sum>
Sum sum_of(const Key& key, ByteView bytes) {
  Sum sum{};
  std::memcpy(&sum, record::checksum(key, bytes).data(), sizeof sum);
  return sum;
}

/// A drop has neither a chunk's format nor, in a server's folder, its key. So it cannot use
/// `Head::check`.
auto tenant_check(std::uint8_t version, Pseudonym tenant) {
  decltype(Head::tenant_check) check{};
  if (version < 3) return check;
  thread_local record::Sha256 sha;
  sha.add(std::as_bytes(std::span(&tenant, 1)));
  std::copy_n(sha.finish().begin(), check.size(), check.begin());
  return check;
}

}  // namespace

std::int64_t table_bytes(const ChunkFormat& format) {
  return static_cast<std::int64_t>(sizeof(Head) + (format.records.size() * kLineBytes));
}

std::int64_t bytes_of(const PooledChunks& source, std::int64_t chunk) {
  return table_bytes(source.sequence->format) +
         kv::bytes_of(source.lease->records(chunk - source.first));
}

void write(const PooledChunks& source, std::int64_t chunk, std::byte* to) {
  const Key key = source.sequence->name(chunk);
  const Pseudonym tenant = source.sequence->pseudonym();
  Head head{0, kVersion, tenant_check(kVersion, tenant), 0};
  std::byte* next_line = to + sizeof head;
  std::byte* next_record = to + table_bytes(source.sequence->format);
  for (const Extent extent : source.lease->records(chunk - source.first)) {
    const ByteView bytes(next_record, extent.bytes);
    next_record = std::copy_n(source.pool.at(extent.offset), extent.bytes, next_record);
    record::Header header{};
    std::memcpy(&header, bytes.data(), sizeof header);
    head.key_id = std::max(head.key_id, header.key_id);
    Line line{static_cast<std::uint32_t>(extent.bytes), {}};
    if (!source.sequence->format.sealed) line.sum = sum_of<decltype(line.sum)>(key, bytes);
    std::memcpy(next_line, &line, kLineBytes);
    next_line += kLineBytes;
  }
  std::memcpy(to + kTenantAt, &tenant, sizeof tenant);
  std::memcpy(to, &head, sizeof head);
  head.check = sum_of<std::uint64_t>(key, {to + sizeof head.check, next_line});
  std::memcpy(to, &head, sizeof head);
}

std::optional<Table> read_table(const ChunkFormat& format, const Key& key, ByteView table) {
  if (std::ssize(table) != table_bytes(format)) return std::nullopt;
  Head head{};
  std::memcpy(&head, table.data(), sizeof head);
  if (!tenant_of(table) ||
      head.check != sum_of<std::uint64_t>(key, table.subspan(sizeof head.check))) {
    return std::nullopt;
  }
  Table read{head.key_id, std::vector<Line>(format.records.size())};
  const std::byte* next = &table[sizeof head];
  for (Line& line : read.lines) {
    std::memcpy(&line.bytes, next, sizeof line.bytes);
    std::memcpy(line.sum.data(), next + sizeof line.bytes, sizeof line.sum);
    next += kLineBytes;
  }
  if (head.version > 1) read.lines.front().sum_bytes -= sizeof(Pseudonym);
  // Whoever holds the tier can forge the check, and these sizes decide what is copied where.
  const bool allowed =
      std::ranges::equal(read.lines, format.records, [](const Line& line, auto bounds) {
        return line.bytes % record::kUnit == 0 &&
               std::cmp_greater_equal(line.bytes, bounds.least) &&
               std::cmp_less_equal(line.bytes, bounds.most);
      });
  return allowed ? std::optional(std::move(read)) : std::nullopt;
}

std::optional<Pseudonym> tenant_of(ByteView start) {
  Head head{};
  Pseudonym tenant = 0;
  if (std::ssize(start) < kNamingBytes) return std::nullopt;
  std::memcpy(&head, start.data(), sizeof head);
  std::memcpy(&tenant, &start[kTenantAt], sizeof tenant);
  if (head.version < 1 || head.version > kVersion ||
      head.tenant_check != tenant_check(head.version, tenant)) {
    return std::nullopt;
  }
  return head.version == 1 ? 0 : tenant;
}

bool sound(const ChunkFormat& format, const Key& key, const Line& line, ByteView record) {
  return format.sealed ||
         std::memcmp(line.sum.data(), record::checksum(key, record).data(), line.sum_bytes) == 0;
}

}  // namespace tokenferry::kv::stored_chunk
