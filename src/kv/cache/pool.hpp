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
    try {
      memory = std::make_shared<device::SharedMemory>(
          with_spare ? spare(kWriteSpare + 1).offset : capacity, options.numa_node);
    } catch (const Error& error) {
      throw Error(concat("KVStore: no pool of this capacity: ", error.what()));
    }
  }

  [[nodiscard]] Extent spare(int number) const {
    return {round_up(capacity, 4096) + (number * spare_bytes), spare_bytes};
  }
  [[nodiscard]] std::byte* at(std::int64_t offset) const { return memory->data() + offset; }

  std::int64_t capacity;
  std::int64_t spare_bytes;
  std::shared_ptr<const device::SharedMemory> memory;  ///< Null once the cache is closed.
  std::array<FairLock, kWriteSpare + 1> spare_locks;
};

}  // namespace tokenferry::kv
