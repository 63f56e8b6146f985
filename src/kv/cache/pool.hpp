#pragma once

#include <array>

#include "core/fair_lock.hpp"
#include "core/host_device.hpp"
#include "kv/cache/cache.hpp"
#include "kv/cache/index.hpp"

namespace tokenferry::kv {

/// The host memory that holds records. With lower tiers it is followed by three spare buffers, for
/// chunks that only pass through: two for reads, and one for writes.
struct Pool {
  static constexpr int kWriteSpare = 2;

  /// A turn at one spare buffer, and an index of the chunks in it.
  struct Spare {
    Spare(Pool& pool, int number)
        : turn(pool.spare_locks[number]), index(std::make_shared<Index>(pool.spare(number))) {}

    FairLock::Request turn;
    std::shared_ptr<Index> index;
  };

  explicit Pool(const CacheOptions& options)
      : capacity(options.capacity), spare_bytes(options.spare_bytes) {
    // No host has the memory for a capacity so large that the sum could overflow.
    const bool with_spare = !options.tiers.empty() && capacity < (std::int64_t{1} << 60);
    if (with_spare) spares_at = round_up(capacity, 4096);
    try {
      memory = std::make_shared<device::SharedMemory>(
          with_spare ? spare(kWriteSpare + 1).offset : capacity, options.numa_node);
    } catch (const Error& error) {
      throw Error(concat("KVStore: no pool of this capacity: ", error.what()));
    }
  }

  /// A server's pool as one client has it: followed by memory of the client's own, with
  /// `lead_bytes` and then its spare buffers. A client without chunks has none.
  Pool(std::shared_ptr<const device::SharedMemory> shared, std::int64_t largest_chunk,
       bool with_spare, std::int64_t lead_bytes)
      : capacity(shared->handle().bytes),
        spare_bytes(with_spare ? spare_bytes_for(capacity, largest_chunk) : 0),
        spares_at(capacity + lead_bytes),
        memory(std::move(shared)) {
    if (largest_chunk > 0)
      own.emplace(device::SharedMemory::Untouched{spare(kWriteSpare + 1).offset - capacity});
  }

  /// A quarter of the pool and at most 64 MiB, but at least one chunk.
  static std::int64_t spare_bytes_for(std::int64_t capacity, std::int64_t largest_chunk) {
    const std::int64_t most = std::min(capacity / 4, std::int64_t{64} << 20);
    return largest_chunk < 1 || largest_chunk > most ? largest_chunk
                                                     : most - (most % largest_chunk);
  }

  [[nodiscard]] Extent spare(int number) const {
    return {spares_at + (number * spare_bytes), spare_bytes};
  }
  [[nodiscard]] std::byte* at(std::int64_t offset) const {
    return own && offset >= capacity ? own->data() + (offset - capacity) : memory->data() + offset;
  }

  std::int64_t capacity;
  std::int64_t spare_bytes;
  std::int64_t spares_at = 0;
  std::shared_ptr<const device::SharedMemory> memory;  ///< Null once the cache is closed.
  std::optional<device::SharedMemory> own;
  std::array<FairLock, kWriteSpare + 1> spare_locks;
};

}  // namespace tokenferry::kv
