#include "kv/pool.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "core/check.hpp"

namespace tokenferry::kv {
namespace {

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

Pool::Pool(device::Backend& backend, const Layout& layout, std::int64_t capacity,
           std::int64_t pin_bytes)
    : most_chunks_(count_chunks(layout, capacity)),
      pin_bytes_(pin_bytes),
      memory_(allocate(capacity, backend.numa_node())) {
  if (backend.peer_memory() == nullptr) {
    pinned_ = mlock(at(0), bytes()) == 0;
    return;
  }
  for (std::int64_t offset = 0; offset < bytes(); offset += pin_bytes) {
    pins_.push_back(backend.pin(at(offset), std::min(pin_bytes, round_up(bytes(), 4096) - offset)));
  }
}

}  // namespace tokenferry::kv
