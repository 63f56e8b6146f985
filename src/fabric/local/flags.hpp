#pragma once

#include <cstdint>
#include <type_traits>

#include "core/host_device.hpp"

// Words in shared host memory, by which one rank's device tells the others how far it has come.
namespace tokenferry::fabric {

inline constexpr int kMostRanks = 1024;

/// A rank raises only its own. A count wraps, so two are compared by their difference.
struct alignas(64) Flag {
  std::uint32_t count;
};

inline constexpr int kOutboxFilled = 0;  ///< Exchanges whose kernels have filled the outbox.
inline constexpr int kCopiedOut = 1;     ///< Fragments that copies have brought to host memory.
inline constexpr int kFlags = 2;

struct FlagPage {
  Flag flags[kFlags];
  std::uint32_t forced;  ///< Set by a peer that gave up on this rank and raised its flags for it.
  // Between this rank's watchdog and its kernels that have waited long for a peer.
  std::uint32_t ended;             ///< The group has ended.
  std::uint32_t gone[kMostRanks];  ///< That rank has left, or its process has ended.
  std::uint32_t lost;              ///< One more than the rank on which a kernel has given up.
};

TF_HOST_DEVICE bool reached(std::uint32_t value, std::uint32_t wanted) {
  return static_cast<std::int32_t>(value - wanted) >= 0;
}

/// Acquires what was written before the `publish` that it sees.
template <class Word>
TF_HOST_DEVICE Word observe(const Word& word) {
#ifdef __CUDA_ARCH__
  Word value;
  if constexpr (sizeof(Word) == 4) {
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(&word) : "memory");
  } else {
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
  }
  return value;
#else
  return __atomic_load_n(&word, __ATOMIC_SEQ_CST);
#endif
}

template <class Word>
TF_HOST_DEVICE void publish(Word& word, std::type_identity_t<Word> value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Word) == 4) {
    asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(&word), "r"(value) : "memory");
  } else {
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(&word), "l"(value) : "memory");
  }
#else
  __atomic_store_n(&word, value, __ATOMIC_SEQ_CST);
#endif
}

}  // namespace tokenferry::fabric
