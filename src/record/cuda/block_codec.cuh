#pragma once

#include "record/codec.hpp"
#include "record/cuda/block.cuh"

// The codec for a body in shared memory. A group is one byte of each plane. While a block works on
// a body, its list of escapes has a byte for each, even where the record has nibbles.
namespace tokenferry::record {

/// Room for a body in which every value is an escape, and for a unit of zeros behind it.
constexpr int kWorkingBodyBytes = (kSegmentGroups * (3 + 8 + 8)) + kUnit;

/// The length of the list, at a byte an escape.
__device__ __forceinline__ std::uint32_t list_length(const Packed& packed) {
  const std::uint32_t per_byte = packed.form.mode == Mode::nibble_escapes ? 2 : 1;
  return min(per_byte * packed.escape_bytes(), packed.values);
}

/// Each group's place in the list of escapes.
struct EscapeIndex {
  alignas(kUnit) std::uint16_t starts[kSegmentGroups];
  BlockReduction counts;

  /// From the planes. It is ready after the next barrier.
  __device__ __forceinline__ void build(const std::uint8_t* body, const Packed& packed) {
    uint2 escaped{};  // A thread counts eight groups in a row.
    if (64 * threadIdx.x < packed.values) {
      const auto plane = [&](std::uint32_t number) {
        return reinterpret_cast<const uint2*>(body + packed.plane_at(number))[threadIdx.x];
      };
      const uint2 a = plane(0);
      const uint2 b = plane(1);
      const uint2 c = plane(2);
      escaped = {a.x & b.x & c.x, a.y & b.y & c.y};
    }
    const std::uint32_t low = __popc(escaped.x);
    const std::uint32_t first = counts.exclusive_sum(low + __popc(escaped.y));
    const auto pair = [](std::uint32_t start, std::uint32_t bits, std::uint32_t below) {
      return ((start + __popc(bits & below)) * 0x10001U) +
             (__popc(bits & (255 * (below + 1))) << 16U);
    };
    reinterpret_cast<uint4*>(starts)[threadIdx.x] = {
        pair(first, escaped.x, 0), pair(first, escaped.x, 0xffff), pair(first + low, escaped.y, 0),
        pair(first + low, escaped.y, 0xffff)};
  }
};

__device__ __forceinline__ std::uint32_t value_in(uint4 group, int index) {
  const std::uint32_t pair = index < 4 ? (index < 2 ? group.x : group.y)  //
                                       : (index < 6 ? group.z : group.w);
  return index % 2 == 0 ? pair & 0xffffU : pair >> 16U;
}

/// Shared memory for choosing a segment's form.
struct Measuring {
  std::uint32_t histogram[256];
  BlockReduction best, escapes, lowest, highest;

  /// As the CPU's `measure`. A thread reads only its own groups of `raw`.
  __device__ __forceinline__ Form choose(const uint4* raw, std::uint32_t raw_bytes) {
    static_assert(kBlockThreads == 256);
    const std::uint32_t groups = raw_bytes / kUnit;
    histogram[threadIdx.x] = 0;
    __syncthreads();
    for (std::uint32_t group = threadIdx.x; group < groups; group += kBlockThreads) {
      const auto* values = reinterpret_cast<const std::uint16_t*>(raw + group);
      atomicAdd(&histogram[exponent_of(values[sampled(group)])], 1);
    }
    __syncthreads();

    std::uint32_t covered = 0;  // Each thread tries one base, and the lowest of the best wins.
    if (threadIdx.x <= 256 - kEscape) {
#pragma unroll
      for (std::uint32_t i = 0; i < kEscape; ++i) covered += histogram[threadIdx.x + i];
    }
    Survey own{255 - (best.max((covered << 8U) | (255 - threadIdx.x)) & 255U), 0, 255, 0};
#pragma unroll 1
    for (std::uint32_t group = threadIdx.x; group < groups; group += kBlockThreads) {
      const uint4 values = raw[group];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const std::uint32_t exponent = exponent_of(value_in(values, i));
        own.escapes += exponent - own.base < kEscape ? 0 : 1;
        own.lowest = min(own.lowest, exponent);
        own.highest = max(own.highest, exponent);
      }
    }
    return choose_form(raw_bytes, {own.base, escapes.sum(own.escapes),
                                   255 - lowest.max(255 - own.lowest), highest.max(own.highest)});
  }
};

/// What `pack_group` leaves for the list.
struct GroupEscapes {
  std::uint64_t exponents;  ///< A byte each, which unlike registers can be indexed at run time.
  std::uint32_t escaped;    ///< A bit each.
};

/// Writes all of a group but its escapes.
__device__ __forceinline__ GroupEscapes pack_group(uint4 values, std::uint8_t* body,
                                                   const Packed& packed, std::uint32_t group) {
  // Shifts and byte permutations gather four values' bytes in a word.
  const auto exponents_of = [](std::uint32_t a, std::uint32_t b) {
    return __byte_perm(a >> 7U, b >> 7U, 0x6420);
  };
  const auto rests_of = [](std::uint32_t a, std::uint32_t b) {
    return (__byte_perm(a, b, 0x7531) & 0x80808080U) | (__byte_perm(a, b, 0x6420) & 0x7f7f7f7fU);
  };
  const std::uint64_t exponents =
      exponents_of(values.x, values.y) | (std::uint64_t{exponents_of(values.z, values.w)} << 32U);
  std::uint32_t planes = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {  // The product puts a code's three bits a byte apart.
    const std::uint32_t code = code_of(exponent_of(value_in(values, i)), packed.form.base);
    planes |= ((code * 0x4081U) & 0x010101U) << i;
  }
#pragma unroll
  for (std::uint32_t plane = 0; plane < 3; ++plane)
    body[packed.plane_at(plane) + group] = planes >> (8 * plane);
  reinterpret_cast<uint2*>(body + packed.mantissas_at())[group] = {rests_of(values.x, values.y),
                                                                   rests_of(values.z, values.w)};
  return {exponents, planes & (planes >> 8U) & (planes >> 16U)};
}

/// Packs the raw groups in `text` in place. It starts and ends with a barrier.
__device__ __forceinline__ void pack(uint4* text, const Packed& packed, EscapeIndex& index) {
  auto* body = reinterpret_cast<std::uint8_t*>(text);
  std::uint8_t* list = body + packed.escapes_at();
  const std::uint32_t length = list_length(packed);
  const bool nibbles = packed.form.mode == Mode::nibble_escapes;
  uint4 values[kThreadGroups];
#pragma unroll
  for (int turn = 0; turn < kThreadGroups; ++turn) values[turn] = text[own_group(turn)];
  __syncthreads();

  GroupEscapes escapes[kThreadGroups] = {};
#pragma unroll
  for (int turn = 0; turn < kThreadGroups; ++turn) {
    if (8 * own_group(turn) < packed.values)
      escapes[turn] = pack_group(values[turn], body, packed, own_group(turn));
  }
#pragma unroll 1
  for (std::uint32_t unit = threadIdx.x; unit < length / kUnit; unit += kBlockThreads)
    reinterpret_cast<uint4*>(list)[unit] = {};
  __syncthreads();
  index.build(body, packed);
  __syncthreads();

#pragma unroll
  for (int turn = 0; turn < kThreadGroups; ++turn) {
    // Pages that have changed since they were measured may have more escapes than fit.
    std::uint32_t at = index.starts[own_group(turn)];
#pragma unroll 1
    for (std::uint32_t rest = escapes[turn].escaped; rest != 0 && at < length; rest &= rest - 1) {
      const std::uint32_t exponent = (escapes[turn].exponents >> (8 * (__ffs(rest) - 1))) & 255U;
      list[at++] = nibbles ? packed.nibble_for(exponent) : exponent;
    }
  }
  __syncthreads();
  const std::uint32_t words = nibbles ? packed.escape_bytes() / 4 : 0;
  auto* halves = reinterpret_cast<std::uint32_t*>(list);
#pragma unroll 1
  for (std::uint32_t word = threadIdx.x; word < words; word += kBlockThreads)
    halves[word] |= halves[words + word] << 4U;
  __syncthreads();
}

/// Shared memory for unpacking a group without a branch: a nibble for each value selects its
/// exponent's byte from the seven common ones, or from the next eight escapes.
///
/// Exponents are kept *turned*, with their lowest bit on top. A value's two bytes are then its
/// turned exponent and its sign and mantissa, with their top bits swapped.
class Unpacker {
 public:
  /// Once for a block, before a barrier.
  __device__ __forceinline__ void initialize() {
    static_assert(kBlockThreads == 256);
    std::uint32_t bits = (threadIdx.x | (threadIdx.x << 12U)) & 0x000f000fU;
    bits = (bits | (bits << 6U)) & 0x03030303U;
    spread_[threadIdx.x] = (bits | (bits << 3U)) & 0x11111111U;
  }

  /// Rewrites the body's list as turned exponents. `unpack` may follow after a barrier.
  __device__ __forceinline__ void prepare(std::uint8_t* body, const Packed& packed) {
    std::uint8_t* list = body + packed.escapes_at();
    const std::uint32_t bytes = packed.escape_bytes();
    const std::uint32_t length = list_length(packed);
#pragma unroll 1
    for (std::uint32_t at = threadIdx.x; at < bytes; at += kBlockThreads) {
      const std::uint32_t stored = list[at];
      if (packed.form.mode == Mode::byte_escapes) {
        list[at] = turn(stored);
      } else {
        list[at] = turn(packed.exponent_for(stored & 15U));
        if (bytes + at < length) list[bytes + at] = turn(packed.exponent_for(stored >> 4U));
      }
    }
    if (threadIdx.x < 8) {
      reinterpret_cast<std::uint8_t*>(&common_)[threadIdx.x] = turn(packed.form.base + threadIdx.x);
      reinterpret_cast<std::uint16_t*>(list + length)[threadIdx.x] = 0;
    }
    index_.build(body, packed);
  }

  __device__ __forceinline__ uint4 unpack(const std::uint8_t* body, const Packed& packed,
                                          std::uint32_t group) const {
    const auto plane = [&](int number) { return spread_[body[packed.plane_at(number) + group]]; };
    const std::uint32_t codes = plane(0) + (2 * plane(1)) + (4 * plane(2));
    const std::uint32_t escaped = ((codes + 0x11111111U) >> 3U) & 0x11111111U;
    const std::uint32_t ranks = escaped * 0x11111110U;  // The group's escapes before each value.
    const std::uint32_t sources = 0x32103210U + (4 * escaped);

    // Damage can make the planes count past the list. Those escapes are its zeros.
    const std::uint32_t at = min(index_.starts[group], list_length(packed));
    const auto* words =
        reinterpret_cast<const std::uint32_t*>(body + packed.escapes_at() + (at & ~3U));
    const std::uint32_t middle = words[1];
    const uint2 listed{__funnelshift_r(words[0], middle, 8 * at),
                       __funnelshift_r(middle, words[2], 8 * at)};
    const uint2 common = common_;

    const auto four_values = [&](unsigned shift, std::uint32_t rests) {
      const uint2 both{select(common, codes >> shift), select(listed, ranks >> shift)};
      const std::uint32_t turned = select(both, sources >> shift);
      const std::uint32_t swap = (turned ^ rests) & 0x80808080U;
      return uint2{__byte_perm(rests ^ swap, turned ^ swap, 0x5140),
                   __byte_perm(rests ^ swap, turned ^ swap, 0x7362)};
    };
    const uint2 rests = reinterpret_cast<const uint2*>(body + packed.mantissas_at())[group];
    const uint2 first = four_values(0, rests.x);
    const uint2 second = four_values(16, rests.y);
    return {first.x, first.y, second.x, second.y};
  }

 private:
  __device__ __forceinline__ static std::uint8_t turn(std::uint32_t exponent) {
    return (exponent * 257) >> 1U;
  }

  /// `__byte_perm` without the mask that it spends on selectors, none of which is above 7.
  __device__ __forceinline__ static std::uint32_t select(uint2 bytes, std::uint32_t selectors) {
    std::uint32_t chosen = 0;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(chosen) : "r"(bytes.x), "r"(bytes.y), "r"(selectors));
    return chosen;
  }

  std::uint32_t spread_[256];  // Of a plane's byte: its bits, four apart.
  uint2 common_;
  EscapeIndex index_;
};

}  // namespace tokenferry::record
