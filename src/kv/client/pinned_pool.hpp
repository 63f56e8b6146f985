#pragma once

#include <sys/mman.h>

#include <algorithm>

#include "core/host_device.hpp"
#include "device/backend.hpp"
#include "device/host_memory.hpp"

namespace tokenferry::kv {

/// The cache's pool, as the client and its device reach it.
class PinnedPool {
 public:
  /// Drivers fail on one huge registration, so the pool is pinned in parts of this size.
  static constexpr std::int64_t kPinBytes = std::int64_t{1} << 30;

  PinnedPool(device::Backend& backend, std::shared_ptr<const device::SharedMemory> memory,
             std::int64_t pin_bytes)
      : pin_bytes_(pin_bytes), memory_(std::move(memory)) {
    const std::int64_t all = memory_->handle().bytes;
    // A back end without memory of its own has no driver whose pins would lock the pages.
    pinned_ = backend.peer_memory() != nullptr || mlock(at(0), all) == 0;
    for (std::int64_t offset = 0; offset < all; offset += pin_bytes)
      pins_.push_back(backend.pin(at(offset), std::min(pin_bytes, round_up(all, 4096) - offset)));
  }

  [[nodiscard]] bool pinned() const { return pinned_; }
  [[nodiscard]] std::byte* at(std::int64_t offset) const { return memory_->data() + offset; }

  /// The same byte for the device, whose address for it may differ from the host's.
  [[nodiscard]] std::byte* device_address(std::int64_t offset) const {
    return pins_[offset / pin_bytes_].get() + (offset % pin_bytes_);
  }

  /// How many bytes from `offset` on one device copy may cover.
  [[nodiscard]] std::int64_t reach(std::int64_t offset) const {
    return pin_bytes_ - (offset % pin_bytes_);
  }

 private:
  std::int64_t pin_bytes_;
  std::shared_ptr<const device::SharedMemory> memory_;
  std::vector<device::Memory> pins_;  // After `memory_`, so that they end before it does.
  bool pinned_;
};

}  // namespace tokenferry::kv
