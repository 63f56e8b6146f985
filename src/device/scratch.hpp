#pragma once

#include <cstdint>

#include "core/host_device.hpp"
#include "device/backend.hpp"

namespace tokenferry::device {

/// A size with some room to spare, so that needs that creep upwards seldom reallocate.
constexpr std::int64_t with_headroom(std::int64_t bytes) {
  return round_up(bytes + (bytes / 4), 256);
}

/// Device memory that grows with need and keeps no contents.
class Scratch {
 public:
  /// The device must have left the memory whenever this is false and `reserve` is called.
  [[nodiscard]] bool holds(std::int64_t bytes) const { return bytes <= bytes_; }

  template <class Item>
  Item* reserve(Backend& backend, std::int64_t bytes) {
    if (!holds(bytes)) {
      memory_ = backend.allocate(with_headroom(bytes));
      bytes_ = with_headroom(bytes);
    }
    return reinterpret_cast<Item*>(memory_.get());
  }

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

 private:
  Memory memory_;
  std::int64_t bytes_ = 0;
};

}  // namespace tokenferry::device
