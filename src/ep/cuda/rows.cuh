#pragma once

#include "device/cuda/warp.cuh"
#include "ep/kernel_arguments.hpp"

// What the kernels that move rows share. A block takes a row at a time. They are bound by memory,
// so each thread issues several loads before it uses one.
namespace tokenferry::ep {

inline constexpr int kRowThreads = 256;  ///< At most; a short row gets fewer.
inline constexpr int kInFlight = 4;
inline constexpr int kWide = sizeof(uint4);

/// What one thread moves at a time: a single load or store.
template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount) Pack {
  static constexpr int kItems = kCount;
  Element items[kCount];
};

// The compiler may split an access to a pack of small elements; through words it does not.
template <class Unit>
__device__ __forceinline__ Unit load_unit(const std::byte* row, int unit) {
  if constexpr (sizeof(Unit) == kWide) {
    return same_bits<Unit>(reinterpret_cast<const uint4*>(row)[unit]);
  } else {
    return reinterpret_cast<const Unit*>(row)[unit];
  }
}

template <class Unit>
__device__ __forceinline__ void store_unit(std::byte* row, int unit, Unit value) {
  if constexpr (sizeof(Unit) == kWide) {
    reinterpret_cast<uint4*>(row)[unit] = same_bits<uint4>(value);
  } else {
    reinterpret_cast<Unit*>(row)[unit] = value;
  }
}

/// Loads a thread's units of a row, from `first` on. Those past its end are zero.
template <class Unit, int kUnits>
__device__ __forceinline__ void load_units(Unit (&values)[kUnits], const std::byte* row, int first,
                                           int units) {
#pragma unroll
  for (int i = 0; i < kUnits; ++i) {
    const int unit = first + (i * blockDim.x);
    values[i] = unit < units ? load_unit<Unit>(row, unit) : Unit{};
  }
}

template <class Unit, int kUnits>
__device__ __forceinline__ void store_units(std::byte* row, const Unit (&values)[kUnits], int first,
                                            int units) {
#pragma unroll
  for (int i = 0; i < kUnits; ++i) {
    const int unit = first + (i * blockDim.x);
    if (unit < units) store_unit(row, unit, values[i]);
  }
}

/// Calls `body` with the widest unit that the alignment allows.
template <class Body>
__device__ __forceinline__ void with_unit(std::uint64_t low_bits, const Body& body) {
  if (low_bits % kWide == 0) return body(uint4{});
  if (low_bits % 2 == 0) return body(std::uint16_t{});
  body(std::uint8_t{});
}

/// The same with a pack of the plane's type.
template <class Body>
__device__ __forceinline__ void with_pack(DType dtype, std::uint64_t low_bits, const Body& body) {
  const auto as = [&]<class Element>(Element) {
    if (low_bits % kWide == 0) return body(Pack<Element, kWide / sizeof(Element)>{});
    body(Pack<Element, 1>{});
  };
  constexpr int kBrainCode = 4;
  if (dtype.bits == 32) return as(0.0F);
  if (dtype.code == kBrainCode) return as(BFloat16{});
  as(Float16{});
}

template <class Unit>
using ElementOf = std::remove_extent_t<decltype(Unit::items)>;

/// Reads a row once, and writes it to `to(0)` up to `to(count - 1)`.
template <class To>
__device__ void copy_row(const PlaneArgs& plane, const std::byte* from, int count, const To& to) {
  with_unit(plane.low_bits(), [&]<class Unit>(Unit) {
    const auto units = static_cast<int>(plane.bytes / sizeof(Unit));
#pragma unroll 1
    for (int first = threadIdx.x; first < units; first += kInFlight * blockDim.x) {
      Unit values[kInFlight];
      load_units(values, from, first, units);
#pragma unroll 1
      for (int j = 0; j < count; ++j) store_units(to(j), values, first, units);
    }
  });
}

/// `word` is all zeros or all ones, which is NaN in every floating type.
__device__ inline void fill_row(const PlaneArgs& plane, std::int64_t row, std::uint32_t word) {
  with_unit(plane.low_bits(), [&]<class Unit>(Unit) {
    const uint4 words{word, word, word, word};
    Unit value;
    memcpy(&value, &words, sizeof value);
#pragma unroll 1
    for (int unit = threadIdx.x; unit < plane.bytes / sizeof(Unit); unit += blockDim.x) {
      store_unit(plane.out + (row * plane.out_stride), unit, value);
    }
  });
}

/// The length of a list that a warp has read, a lane an entry, and that a negative entry ends.
__device__ inline int list_length(int entry) {
  const unsigned ended = __ballot_sync(device::kAllLanes, entry < 0);
  return ended == 0 ? device::kWarp : __ffs(ended) - 1;
}

}  // namespace tokenferry::ep
