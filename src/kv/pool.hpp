#pragma once

#include <cstdint>
#include <vector>

#include "device/backend.hpp"
#include "device/host_memory.hpp"
#include "kv/layout.hpp"

namespace tokenferry::kv {

/// The host memory that holds records: one mapping, addressed by offsets. Each layer has a region
/// of its own, so that one layer of consecutive chunks is one piece for a copy engine.
class Pool {
 public:
  /// Drivers fail on one huge registration, so the pool is pinned in pieces of this size.
  static constexpr std::int64_t kPinBytes = std::int64_t{1} << 30;

  Pool(device::Backend& backend, const Layout& layout, std::int64_t capacity,
       std::int64_t pin_bytes = kPinBytes);

  [[nodiscard]] std::int64_t slots() const { return slots_; }
  [[nodiscard]] std::int64_t bytes() const { return memory_.handle().bytes; }
  [[nodiscard]] bool pinned() const { return pinned_; }
  [[nodiscard]] std::byte* at(std::int64_t offset) const { return memory_.data() + offset; }

  [[nodiscard]] std::int64_t record_offset(std::size_t layer, std::int64_t slot) const {
    return regions_[layer].start + (slot * regions_[layer].record_bytes);
  }

  /// How many bytes from `offset` on one device copy may cover.
  [[nodiscard]] std::int64_t reach(std::int64_t offset) const {
    return pin_bytes_ - (offset % pin_bytes_);
  }

 private:
  struct Region {
    std::int64_t start;
    std::int64_t record_bytes;
  };

  std::int64_t slots_;
  std::int64_t pin_bytes_;
  std::vector<Region> regions_;
  device::SharedMemory memory_;
  std::vector<device::Memory> pins_;  // After `memory_`, so that they end before it does.
  bool pinned_ = true;
};

}  // namespace tokenferry::kv
