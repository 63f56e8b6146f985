#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "kv/index.hpp"
#include "kv/layout.hpp"
#include "kv/pool.hpp"
#include "record/tickets.hpp"

namespace tokenferry::kv {

/// The pages of one transfer. They fill its chunks in order, but a load may leave out pages at the
/// start of the first chunk and the end of the last.
struct PageList {
  std::vector<std::int32_t> ids;
  std::int64_t skipped = 0;  ///< At the start.
};

/// The records of one transfer: what a mover asks for, and what it reports. For one thread.
class Shipment {
 public:
  struct Setting {
    const Layout& layout;
    const Pool& pool;
    Index& index;
    record::Tickets tickets;
  };

  /// To save chunks with these keys. Room that is not committed goes back with the shipment.
  Shipment(Setting setting, PageList pages, std::span<const Key> keys);
  /// To load the chunks of `lease` from `first` on that `pages` reaches.
  Shipment(Setting setting, PageList pages, const Lease& lease, std::int64_t first);
  Shipment(const Shipment&) = delete;
  Shipment& operator=(const Shipment&) = delete;
  ~Shipment();

  [[nodiscard]] const Layout& layout() const { return setting_.layout; }
  [[nodiscard]] const PageList& pages() const { return pages_; }
  /// A save's number shrinks when `place` runs out of room.
  [[nodiscard]] std::int64_t chunks() const { return std::ssize(records_); }
  [[nodiscard]] Extent extent(std::size_t layer, std::int64_t chunk) const {
    return records_[chunk][layer];
  }

  record::Ticket ticket(std::size_t layer, std::int64_t chunk);

  /// Finds room for one layer of the chunks from `first` on; layers come in order. Where there is
  /// none, it gives up the last chunks and reuses their room.
  void place(std::size_t layer, std::int64_t first, std::span<const std::uint32_t> sizes);
  /// Adds the saved chunks to the index, behind `prefix`.
  void commit(Lease& prefix);

  void fail(std::int64_t chunk) { failed_.insert(chunk); }
  /// Drops the chunks that failed from the index, and throws IntegrityError, if there are any.
  void report_failures(const Lease& lease, std::int64_t first) const;

 private:
  Setting setting_;
  PageList pages_;
  bool saving_;
  std::vector<Key> keys_;
  std::vector<Records> records_;
  std::set<std::int64_t> failed_;
};

}  // namespace tokenferry::kv
