#pragma once

#include "kv/cache/pool.hpp"

namespace tokenferry::kv {

using ByteView = std::span<const std::byte>;

/// Consecutive chunks in the pool, from number `first` of their sequence on.
struct PooledChunks {
  const Pool& pool;
  std::shared_ptr<const Sequence> sequence;
  std::shared_ptr<const Lease> lease;
  std::int64_t first;
  std::function<bool()> shed{};  ///< Whether the pool needs their room more than a tier needs them.

  [[nodiscard]] std::int64_t end() const { return first + lease->size(); }
};

/// A chunk as the lower tiers hold it: a table, then the records in the order of their layers.
/// docs/reference/formats.md is the specification.
namespace stored_chunk {

struct Line {
  std::uint32_t bytes;
  std::array<std::byte, 12> sum;         ///< Zeros for a sealed record, whose tags do better.
  std::uint32_t sum_bytes = sizeof sum;  ///< Those of its first bytes that count.
};

struct Table {
  std::uint32_t key_id = 0;  ///< The newest that a record is sealed with.
  std::vector<Line> lines;
};

std::int64_t table_bytes(const ChunkFormat& format);
inline std::int64_t largest(const ChunkFormat& format) {
  return table_bytes(format) + format.largest;
}

std::int64_t bytes_of(const PooledChunks& source, std::int64_t chunk);
void write(const PooledChunks& source, std::int64_t chunk, std::byte* to);

/// Nothing unless this is the whole table of that chunk, with sizes that the format allows.
std::optional<Table> read_table(const ChunkFormat& format, const Key& key, ByteView table);
inline constexpr std::int64_t kNamingBytes = 32;
/// The tenant that a stored chunk names in its first `kNamingBytes`, or 0 in version 1, which names
/// none. Nothing if those bytes are damaged, and then no store can load the chunk.
std::optional<Pseudonym> tenant_of(ByteView start);
/// False for damage that opening the record would not notice.
bool sound(const ChunkFormat& format, const Key& key, const Line& line, ByteView record);

}  // namespace stored_chunk
}  // namespace tokenferry::kv
