#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "device/backend.hpp"
#include "device/host_memory.hpp"

namespace tokenferry::fabric {

/// Memory that one rank writes and its peers map.
class Window {
 public:
  enum class Kind : std::uint8_t {
    local,   ///< Device memory, in a group with no peers.
    device,  ///< Device memory that other GPUs map.
    host,    ///< Shared host memory that the device can reach.
    control  ///< Shared host memory for the processor alone.
  };

  /// Plain bytes, to be sent to a peer.
  struct Handle {
    std::uint64_t serial = 0;  ///< From 1, within a process.
    std::int32_t process = 0;
    Kind kind = Kind::local;
    Device device{};
    device::SharedMemory::Handle shared{};
    device::IpcHandle ipc{};
  };

  static std::shared_ptr<Window> create(device::Backend& backend, Kind kind, std::int64_t bytes);
  static std::shared_ptr<Window> open(device::Backend& backend, const Handle& handle);

  /// The address for the device; for `control`, the one for the processor.
  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  /// The address for the processor, of a window in host memory.
  [[nodiscard]] std::byte* host_data() const { return shared_ ? shared_->data() : nullptr; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }  ///< 0 in an opened window.
  [[nodiscard]] const Handle& handle() const { return handle_; }

 private:
  void reach_shared(device::Backend& backend, device::SharedMemory shared);

  Handle handle_;
  std::int64_t bytes_ = 0;
  std::optional<device::SharedMemory> shared_;
  device::Memory memory_;  // After `shared_`, so that it is unpinned before it is unmapped.
};

}  // namespace tokenferry::fabric
