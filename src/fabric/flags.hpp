#pragma once

#include <cstdint>

#include "core/host_device.hpp"

// Words in shared host memory, by which one rank's device tells the others how far it has come.
namespace tokenferry::fabric {

/// A rank raises only its own. A count wraps, so two are compared by their difference.
struct alignas(64) Flag {
  std::uint32_t count;
  std::uint32_t signature;  ///< Of the call that raised it.
  std::uint32_t awaited;    ///< The count for which this rank's kernels wait at all others.
};

inline constexpr int kPacked = 0;   ///< Exchanges whose kernels have filled the outbox.
inline constexpr int kShipped = 1;  ///< Pieces that copies have brought to host memory.
inline constexpr int kReady = 2;    ///< Fillings of a fixed window; one flag for each of two.
inline constexpr int kDone = 4;     ///< Readings of the peers' fixed windows; likewise.
inline constexpr int kFlags = 6;

struct FlagPage {
  Flag flags[kFlags];
  std::uint32_t ended;   ///< Set by its own rank, to release its waiting kernels.
  std::uint32_t forced;  ///< Set by a peer that gave up on this rank and raised its flags for it.
};

TF_HOST_DEVICE bool reached(std::uint32_t value, std::uint32_t wanted) {
  return static_cast<std::int32_t>(value - wanted) >= 0;
}

/// Acquires what was written before the `publish` that it sees.
TF_HOST_DEVICE std::uint32_t observe(const std::uint32_t& word) {
#ifdef __CUDA_ARCH__
  std::uint32_t value;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(&word) : "memory");
  return value;
#else
  return __atomic_load_n(&word, __ATOMIC_SEQ_CST);
#endif
}

TF_HOST_DEVICE void publish(std::uint32_t& word, std::uint32_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(&word), "r"(value) : "memory");
#else
  __atomic_store_n(&word, value, __ATOMIC_SEQ_CST);
#endif
}

}  // namespace tokenferry::fabric
