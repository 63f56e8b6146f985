#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "kv/layout.hpp"
#include "kv/pool.hpp"
#include "kv/reservation.hpp"
#include "observe/events.hpp"
#include "record/tickets.hpp"

namespace tokenferry::kv {

/// The pages of one transfer. They fill its chunks in order, but a load may leave out pages at the
/// start of the first chunk and the end of the last.
struct PageList {
  std::vector<std::int32_t> ids;
  std::int64_t skipped = 0;  ///< At the start.

  [[nodiscard]] std::int64_t chunks(std::int64_t chunk_pages) const {
    return ids.empty() ? 0 : divide_up(skipped + std::ssize(ids), chunk_pages);
  }
  /// The pages of `count` chunks from `first` on.
  [[nodiscard]] PageList part(std::int64_t first, std::int64_t count,
                              std::int64_t chunk_pages) const;
};

/// The records that a mover moves in one pass: what it asks for, and what it reports. For one
/// thread.
class Shipment {
 public:
  struct Setting {
    const Layout& layout;
    const Pool& pool;
    record::Tickets& tickets;
    std::int64_t page_tokens = 1;
  };

  /// To save chunks with these keys into `room`.
  Shipment(const Setting& setting, PageList pages, std::span<const Key> keys, Reservation& room);
  /// To load these chunks. `records` outlives the shipment.
  Shipment(const Setting& setting, PageList pages, std::span<const Key> keys,
           const std::vector<Records>& records);

  [[nodiscard]] const Layout& layout() const { return setting_.layout; }
  [[nodiscard]] const PageList& pages() const { return pages_; }
  /// A save's number shrinks when `place` runs out of room.
  [[nodiscard]] std::int64_t chunks() const { return std::ssize(records_); }
  [[nodiscard]] Extent extent(std::size_t layer, std::int64_t chunk) const {
    return records_[chunk][layer];
  }

  record::Ticket ticket(std::size_t layer, std::int64_t chunk);

  /// As `Reservation::place`.
  void place(std::size_t layer, std::int64_t first, std::span<const std::uint32_t> sizes,
             const std::function<void()>& settle = {}) {
    room_->place(layer, first, sizes, settle);
  }

  /// Adds what the first `layers` layers have moved.
  void add_to(observe::Transfer& account, std::size_t layers) const;

  void fail(std::int64_t chunk) { failed_.insert(chunk); }
  [[nodiscard]] const std::set<std::int64_t>& failed() const { return failed_; }

 private:
  Setting setting_;
  PageList pages_;
  std::span<const Key> keys_;
  const std::vector<Records>& records_;
  Reservation* room_ = nullptr;  // Null for a load.
  std::set<std::int64_t> failed_;
};

}  // namespace tokenferry::kv
