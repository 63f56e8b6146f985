#pragma once

#include <cstdint>

#include "device/scratch.hpp"

namespace tokenferry::fabric {

enum class Place : std::uint8_t { host, device };

/// Pinned or device memory that grows with need and keeps no contents.
class Buffer {
 public:
  Buffer(device::Backend& backend, Place place) : backend_(&backend), place_(place) {}

  /// Whoever used the last result must have left it.
  template <class Item = std::byte>
  std::span<Item> reserve(std::size_t count) {
    if (const auto bytes = static_cast<std::int64_t>(count * sizeof(Item)); bytes > bytes_) {
      memory_ = nullptr;
      bytes_ = 0;
      const std::int64_t room = device::with_headroom(bytes);
      memory_ = place_ == Place::host ? backend_->allocate_pinned(room) : backend_->allocate(room);
      bytes_ = room;
    }
    return {reinterpret_cast<Item*>(memory_.get()), count};
  }

 private:
  device::Backend* backend_;
  Place place_;
  device::Memory memory_;
  std::int64_t bytes_ = 0;
};

}  // namespace tokenferry::fabric
