#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>

namespace tokenferry::stand_in {

constexpr std::byte kRubbish{0x7b};

/// Memory that GPUs reach.
struct Region {
  enum Kind : std::uint8_t { device, imported, pinned, managed };

  Kind kind;
  std::uint64_t address;  ///< As GPUs see it.
  std::size_t bytes;
  std::byte* data;
  int gpu = -1;   ///< Which allocated or imported it.
  int file = -1;  ///< Holds device memory, for other processes.
  std::shared_ptr<void> owner{};

  [[nodiscard]] bool holds(std::uint64_t first, std::size_t count) const {
    return first - address <= bytes && count <= bytes - (first - address);
  }
};

/// The address space of one process's GPUs. Addresses of device memory and of registered host
/// memory are never given twice, and the host faults if it follows one.
class Memory {
 public:
  /// What `cudaIpcMemHandle_t` holds.
  struct Handle {
    int process;
    int file;
    int gpu;
    std::size_t bytes;
  };

  Region& allocate_device(int gpu, std::size_t bytes);
  /// Null if the owner has gone.
  Region* import(int gpu, const Handle& handle);
  /// At the host's address.
  Region& allocate_host(Region::Kind kind, std::size_t bytes);
  /// Null if some of it is registered already.
  Region* register_host(void* host, std::size_t bytes);
  Region* registered(const void* host);
  void remove(const Region& region) { regions_.erase(std::uint64_t{region.address}); }

  Region* find(std::uint64_t address);
  Region* find(const void* address) { return find(reinterpret_cast<std::uint64_t>(address)); }
  /// The region of an access by a kernel on `gpu`. Throws a Fault if it may not be made.
  const Region& reach(std::uint64_t address, std::size_t bytes, int gpu);
  /// The bytes at one end of a copy, which may be in any memory of the host.
  std::byte* locate(const void* address, std::size_t bytes);
  [[nodiscard]] std::int64_t allocated(int gpu) const;

  /// Pairs of a GPU and another whose memory it may use.
  std::set<std::pair<int, int>> peers;

 private:
  Region& add(Region region);
  Region& map_file(Region::Kind kind, int gpu, int file, std::size_t bytes);

  std::map<std::uint64_t, Region> regions_;
  std::uint64_t used_ = 0;
};

}  // namespace tokenferry::stand_in
