#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/floats.hpp"
#include "core/host_device.hpp"

// A kernel is a plain struct, so that the tests can run it on the CPU, thread by thread:
//
//   static constexpr int kThreads;   threads of a block
//   static constexpr int kPhases;    a block's threads meet at a barrier between phases
//   struct Shared;                   what a block shares
//   void operator()(int phase, Position at, Shared& shared) const;
//
// A launcher has `launch(kernel, blocks, stream)`.
namespace tokenferry::device {

struct Position {
  std::int64_t block;
  int thread;
};

/// What one thread moves at a time: a single load or store, up to 16 bytes.
template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount) Pack {
  Element items[kCount];
};

using Wide = Pack<std::uint32_t, 4>;

// The compiler may split an access to a pack of small elements; through words it does not.
template <class Unit>
TF_HOST_DEVICE Unit load_whole(const Unit* from) {
  if constexpr (sizeof(Unit) == sizeof(Wide)) {
    return same_bits<Unit>(*reinterpret_cast<const Wide*>(from));
  } else {
    return *from;
  }
}

template <class Unit>
TF_HOST_DEVICE void store_whole(Unit* to, Unit value) {
  if constexpr (sizeof(Unit) == sizeof(Wide)) {
    *reinterpret_cast<Wide*>(to) = same_bits<Wide>(value);
  } else {
    *to = value;
  }
}

TF_HOST_DEVICE int count_bits(std::uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

// On the CPU a block's threads run one after another.
#ifdef __CUDA_ARCH__
TF_HOST_DEVICE void atomic_add(std::uint32_t& to, std::uint32_t value) { atomicAdd(&to, value); }
TF_HOST_DEVICE void atomic_min(std::uint32_t& to, std::uint32_t value) { atomicMin(&to, value); }
TF_HOST_DEVICE void atomic_max(std::uint32_t& to, std::uint32_t value) { atomicMax(&to, value); }
#else
TF_HOST_DEVICE void atomic_add(std::uint32_t& to, std::uint32_t value) { to += value; }
TF_HOST_DEVICE void atomic_min(std::uint32_t& to, std::uint32_t value) {
  to = value < to ? value : to;
}
TF_HOST_DEVICE void atomic_max(std::uint32_t& to, std::uint32_t value) {
  to = value > to ? value : to;
}
#endif

/// Runs one block on the CPU.
template <class Kernel>
void run_block(const Kernel& kernel) {
  typename Kernel::Shared shared{};
  for (int phase = 0; phase < Kernel::kPhases; ++phase) {
    for (int thread = 0; thread < Kernel::kThreads; ++thread) kernel(phase, {0, thread}, shared);
  }
}

/// Whether `step` divides all of these addresses and sizes.
template <class... Values>
bool all_multiples(std::int64_t step, Values... values) {
  const auto number = []<class Value>(Value value) {
    if constexpr (std::is_pointer_v<Value>) {
      return reinterpret_cast<std::intptr_t>(value);
    } else {
      return value;
    }
  };
  return ((number(values) % step == 0) && ...);
}

}  // namespace tokenferry::device
