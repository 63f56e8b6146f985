#pragma once

#include <cstdint>

#include "device/key_memory.hpp"
#include "device/scratch.hpp"

namespace tokenferry::fabric {

/// `keys` is host memory that core dumps leave out.
enum class MemoryKind : std::uint8_t { host, device, keys };

/// Pinned or device memory that grows with need and keeps no contents.
class Buffer {
 public:
  Buffer(device::Backend& backend, MemoryKind memory_kind)
      : backend_(&backend), memory_kind_(memory_kind) {}

  /// Whoever used the last result must have left it.
  template <class Item = std::byte>
  std::span<Item> reserve(std::size_t count) {
    if (const auto bytes = static_cast<std::int64_t>(count * sizeof(Item)); bytes > bytes_) {
      memory_ = nullptr;
      bytes_ = 0;
      const std::int64_t room = device::with_headroom(bytes);
      memory_ = allocate(room);
      bytes_ = room;
    }
    return {reinterpret_cast<Item*>(memory_.get()), count};
  }

 private:
  device::Memory allocate(std::int64_t bytes) {
    if (memory_kind_ == MemoryKind::keys) return device::allocate_for_keys(*backend_, bytes);
    return memory_kind_ == MemoryKind::host ? backend_->allocate_pinned(bytes)
                                            : backend_->allocate(bytes);
  }

  device::Backend* backend_;
  MemoryKind memory_kind_;
  device::Memory memory_;
  std::int64_t bytes_ = 0;
};

}  // namespace tokenferry::fabric
