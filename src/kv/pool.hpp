#pragma once

#include <cstdint>
#include <vector>

#include "device/backend.hpp"
#include "device/host_memory.hpp"
#include "kv/layout.hpp"
#include "kv/space.hpp"

namespace tokenferry::kv {

/// The host memory that holds records: one mapping, addressed by offsets.
class Pool {
 public:
  /// Drivers fail on one huge registration, so the pool is pinned in pieces of this size.
  static constexpr std::int64_t kPinBytes = std::int64_t{1} << 30;

  /// With lower tiers the pool is followed by three spare parts, for chunks that only pass through:
  /// two for loads, and this one for saves.
  static constexpr int kSaveSpare = 2;

  Pool(device::Backend& backend, const Layout& layout, std::int64_t capacity, bool with_spare,
       std::int64_t pin_bytes = kPinBytes);

  /// More chunks than this never fit, however well they pack.
  [[nodiscard]] std::int64_t most_chunks() const { return most_chunks_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  /// The chunks that fit a spare part, however badly they pack.
  [[nodiscard]] std::int64_t spare_chunks() const { return spare_chunks_; }
  [[nodiscard]] Extent spare(int part) const {
    return {round_up(bytes_, 4096) + (part * spare_bytes_), spare_bytes_};
  }
  [[nodiscard]] bool pinned() const { return pinned_; }
  [[nodiscard]] std::byte* at(std::int64_t offset) const { return memory_.data() + offset; }

  /// The same byte for the device, whose address for it may differ from the host's.
  [[nodiscard]] std::byte* device_address(std::int64_t offset) const {
    return pins_[offset / pin_bytes_].get() + (offset % pin_bytes_);
  }

  /// How many bytes from `offset` on one device copy may cover.
  [[nodiscard]] std::int64_t reach(std::int64_t offset) const {
    return pin_bytes_ - (offset % pin_bytes_);
  }

 private:
  std::int64_t most_chunks_;
  std::int64_t bytes_;
  std::int64_t spare_chunks_;
  std::int64_t spare_bytes_;
  std::int64_t pin_bytes_;
  device::SharedMemory memory_;
  std::vector<device::Memory> pins_;  // After `memory_`, so that they end before it does.
  bool pinned_ = true;
};

}  // namespace tokenferry::kv
