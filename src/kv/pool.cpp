#include "kv/pool.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "core/check.hpp"

namespace tokenferry::kv {
namespace {

std::int64_t count_slots(const Layout& layout, std::int64_t capacity) {
  if (capacity < layout.chunk_stored_bytes) {
    refuse("KVStore", "capacity must hold one chunk, which takes ", layout.chunk_stored_bytes,
           " bytes, got ", capacity);
  }
  return capacity / layout.chunk_stored_bytes;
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
    : slots_(count_slots(layout, capacity)),
      pin_bytes_(pin_bytes),
      memory_(allocate(capacity, backend.numa_node())) {
  std::int64_t start = 0;
  for (const Layer& layer : layout.layers) {
    regions_.push_back({start, layer.record_bytes});
    start += slots_ * layer.record_bytes;
  }
  if (backend.peer_memory() == nullptr) {
    pinned_ = mlock(at(0), bytes()) == 0;
    return;
  }
  for (std::int64_t offset = 0; offset < bytes(); offset += pin_bytes) {
    pins_.push_back(backend.pin(at(offset), std::min(pin_bytes, round_up(bytes(), 4096) - offset)));
  }
}

}  // namespace tokenferry::kv
