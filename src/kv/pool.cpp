#include "kv/pool.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "core/check.hpp"

namespace tokenferry::kv {
namespace {

constexpr std::int64_t kMostSpareBytes = std::int64_t{64} << 20;

std::int64_t count_chunks(const Layout& layout, std::int64_t capacity) {
  if (capacity < layout.largest_chunk) {
    refuse("KVStore", "capacity must hold one chunk, which may take ", layout.largest_chunk,
           " bytes, got ", capacity);
  }
  return capacity / layout.smallest_chunk;
}

device::SharedMemory allocate(std::int64_t capacity, int numa_node) {
  try {
    return device::SharedMemory(capacity, numa_node);
  } catch (const Error& error) {
    throw Error(concat("KVStore: no pool of this capacity: ", error.what()));
  }
}

}  // namespace

Pool::Pool(device::Backend& backend, const Layout& layout, std::int64_t capacity, bool with_spare,
           std::int64_t pin_bytes)
    : most_chunks_(count_chunks(layout, capacity)),
      bytes_(capacity),
      spare_chunks_(std::max<std::int64_t>(
          1, std::min(capacity / 4, kMostSpareBytes) / layout.largest_chunk)),
      spare_bytes_(spare_chunks_ * layout.largest_chunk),
      pin_bytes_(pin_bytes),
      // No host has the memory for a capacity so large that the sum could overflow.
      memory_(
          allocate(with_spare && capacity < (std::int64_t{1} << 60) ? spare(3).offset : capacity,
                   backend.numa_node())) {
  const std::int64_t all = memory_.handle().bytes;
  if (backend.peer_memory() == nullptr) pinned_ = mlock(at(0), all) == 0;
  for (std::int64_t offset = 0; offset < all; offset += pin_bytes) {
    pins_.push_back(backend.pin(at(offset), std::min(pin_bytes, round_up(all, 4096) - offset)));
  }
}

}  // namespace tokenferry::kv
