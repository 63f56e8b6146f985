#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kv/index.hpp"
#include "kv/layout.hpp"
#include "kv/pool.hpp"

// A parcel is a chunk as the lower tiers hold it: a table, then the records in the order of their
// layers. docs/reference/formats.md is the specification.
namespace tokenferry::kv {

using ByteView = std::span<const std::byte>;

/// Consecutive chunks in the pool, of which the first is number `first` of its sequence.
struct Pooled {
  const Pool& pool;
  std::shared_ptr<const Lease> lease;
  std::int64_t first;
  std::function<bool()> shed{};  ///< Whether the pool needs their room more than a tier needs them.

  [[nodiscard]] std::int64_t end() const { return first + lease->size(); }
};

/// Writes and checks the parcels of one layout.
class Parcels {
 public:
  struct Line {
    std::uint32_t bytes;
    std::array<std::byte, 12> sum;  ///< Zeros for a sealed record, whose tags do better.
  };
  struct Table {
    std::uint32_t key_id = 0;  ///< The newest that a record is sealed with.
    std::vector<Line> lines;
  };

  Parcels(const Layout& layout, bool sealed);

  [[nodiscard]] std::int64_t layers() const { return std::ssize(bounds_); }
  [[nodiscard]] std::int64_t table_bytes() const;
  [[nodiscard]] std::int64_t largest() const { return largest_; }

  [[nodiscard]] std::int64_t bytes_of(const Pooled& source, std::int64_t chunk) const;
  void write(const Pooled& source, std::int64_t chunk, std::byte* to) const;

  /// Nothing unless this is the whole table of that chunk, with sizes that the layout allows.
  [[nodiscard]] std::optional<Table> read_table(const Key& key, ByteView table) const;
  /// False for damage that opening the record would not notice.
  [[nodiscard]] bool sound(const Key& key, const Line& line, ByteView record) const;

 private:
  struct Bounds {
    std::int64_t least;
    std::int64_t most;
  };

  std::vector<Bounds> bounds_;  // On each layer's record.
  std::int64_t largest_;
  bool sealed_;
};

}  // namespace tokenferry::kv
