#pragma once

#include <cstdint>

#include "device/cuda/warp.cuh"
#include "record/format.hpp"

// The arithmetic of ChaCha20 and Poly1305. Nothing branches on a secret.
namespace tokenferry::record {

__device__ __forceinline__ void mix(std::uint32_t& sum, std::uint32_t addend, std::uint32_t& turned,
                                    unsigned bits) {
  sum += addend;
  turned ^= sum;
  turned = __funnelshift_l(turned, turned, bits);
}

__device__ __forceinline__ void quarter_round(std::uint32_t& a, std::uint32_t& b, std::uint32_t& c,
                                              std::uint32_t& d) {
  mix(a, b, d, 16);
  mix(c, d, b, 12);
  mix(a, b, d, 8);
  mix(c, d, b, 7);
}

/// ChaCha20's four rows of four words: a block's input, or its key stream.
struct ChaChaBlock {
  uint4 rows[4];

  __device__ __forceinline__ static ChaChaBlock input(const uint4* key, Nonce nonce,
                                                      std::uint32_t counter) {
    return {{{0x61707865, 0x3320646e, 0x79622d32, 0x6b206574},
             key[0],
             key[1],
             {counter, nonce.words[0], nonce.words[1], nonce.words[2]}}};
  }
};

/// By one thread.
__device__ __forceinline__ ChaChaBlock key_stream(const ChaChaBlock& input) {
  ChaChaBlock state = input;
  auto& [a, b, c, d] = state.rows;
#pragma unroll
  for (int round = 0; round < 20; round += 2) {
    quarter_round(a.x, b.x, c.x, d.x);
    quarter_round(a.y, b.y, c.y, d.y);
    quarter_round(a.z, b.z, c.z, d.z);
    quarter_round(a.w, b.w, c.w, d.w);
    quarter_round(a.x, b.y, c.z, d.w);
    quarter_round(a.y, b.z, c.w, d.x);
    quarter_round(a.z, b.w, c.x, d.y);
    quarter_round(a.w, b.x, c.y, d.z);
  }
  const auto add = [](uint4 x, uint4 y) {
    return uint4{x.x + y.x, x.y + y.y, x.z + y.z, x.w + y.w};
  };
  return {
      {add(a, input.rows[0]), add(b, input.rows[1]), add(c, input.rows[2]), add(d, input.rows[3])}};
}

/// By a whole warp, in a third of the instructions: four lanes share a block, and each gets the
/// column `lane % 4` of its key stream.
__device__ __forceinline__ uint4 key_stream_column(const ChaChaBlock& input) {
  const int column = device::lane() % 4;
  const auto own = [column](uint4 row) {
    return column < 2 ? (column == 0 ? row.x : row.y) : (column == 2 ? row.z : row.w);
  };
  const uint4 start{own(input.rows[0]), own(input.rows[1]), own(input.rows[2]), own(input.rows[3])};
  uint4 state = start;
  const auto round_and_turn = [&](int step) {  // From columns to diagonals, or back.
    quarter_round(state.x, state.y, state.z, state.w);
    state.y = __shfl_sync(device::kAllLanes, state.y, column + step, 4);
    state.z = __shfl_sync(device::kAllLanes, state.z, column + 2, 4);
    state.w = __shfl_sync(device::kAllLanes, state.w, column + 4 - step, 4);
  };
#pragma unroll
  for (int round = 0; round < 20; round += 2) {
    round_and_turn(1);
    round_and_turn(3);
  }
  return {state.x + start.x, state.y + start.y, state.z + start.z, state.w + start.w};
}

/// From C++, the compiler widens a factor that is used again, and multiplies in 64 bits.
__device__ __forceinline__ std::uint64_t multiply_add(std::uint32_t a, std::uint32_t b,
                                                      std::uint64_t sum) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(sum) : "r"(a), "r"(b));
  return sum;
}

/// A number modulo 2^130 - 5, in limbs of 26 bits. A product's limbs are under 2^26 + 2^13. The
/// left factor of a product may have limbs of any size, such as the sum of a warp's products.
struct Residue {
  static constexpr std::uint32_t kMask = (1U << 26U) - 1;

  std::uint32_t limbs[5];

  /// Sixteen bytes, with `top` as bit 128.
  __device__ __forceinline__ static Residue of(uint4 block, std::uint32_t top) {
    return {{block.x & kMask, __funnelshift_r(block.x, block.y, 26) & kMask,
             __funnelshift_r(block.y, block.z, 20) & kMask,
             __funnelshift_r(block.z, block.w, 14) & kMask, __funnelshift_r(block.w, top, 8)}};
  }

  template <class Function>
  __device__ __forceinline__ Residue each_limb(Function function) const {
    return {{function(limbs[0]), function(limbs[1]), function(limbs[2]), function(limbs[3]),
             function(limbs[4])}};
  }

  __device__ __forceinline__ Residue operator+(Residue other) const {
#pragma unroll
    for (int i = 0; i < 5; ++i) other.limbs[i] += limbs[i];
    return other;
  }

  __device__ __forceinline__ Residue operator*(Residue other) const {
    Residue product{};
    std::uint64_t carry = 0;
#pragma unroll
    for (int i = 0; i < 5; ++i) {
#pragma unroll
      for (int j = 0; j < 5; ++j) {  // What passes 2^130 comes back five times over.
        carry = multiply_add(limbs[j], other.limbs[(i + 5 - j) % 5] * (j <= i ? 1U : 5U), carry);
      }
      product.limbs[i] = static_cast<std::uint32_t>(carry) & kMask;
      carry >>= 26U;
    }
    carry = product.limbs[0] + (5 * carry);
    product.limbs[0] = static_cast<std::uint32_t>(carry) & kMask;
    product.limbs[1] += static_cast<std::uint32_t>(carry >> 26U);
    return product;
  }

  /// For a product: the low 128 bits of the fully reduced number plus `pad`.
  __device__ __forceinline__ uint4 finish(uint4 pad) const {
    // A product is under twice the modulus, so one subtraction reduces it: add 5 and drop bit 130,
    // exactly if that sum reaches bit 130.
    std::uint32_t over = 5;
#pragma unroll
    for (const std::uint32_t limb : limbs) over = (over + limb) >> 26U;
    std::uint64_t sum = std::uint64_t{limbs[0]} + (5 * over);
    const auto next_word = [&](int limb, std::uint32_t addend) {
      sum += (std::uint64_t{limbs[limb]} << (32 - (6 * limb))) + addend;
      const auto word = static_cast<std::uint32_t>(sum);
      sum >>= 32U;
      return word;
    };
    return {next_word(1, pad.x), next_word(2, pad.y), next_word(3, pad.z), next_word(4, pad.w)};
  }
};

/// Poly1305's inner loop. The key r has so many zero bits that it can multiply whole words, which
/// takes two thirds of the instructions of a product of residues.
class Accumulator {
 public:
  /// `r` is clamped.
  __device__ __forceinline__ explicit Accumulator(uint4 r) : r_{r.x, r.y, r.z, r.w} {}

  /// Adds a whole block of the message, and multiplies by r.
  __device__ __forceinline__ void absorb(uint4 block) {
    asm("add.cc.u32 %0, %0, %5;\n\t"
        "addc.cc.u32 %1, %1, %6;\n\t"
        "addc.cc.u32 %2, %2, %7;\n\t"
        "addc.cc.u32 %3, %3, %8;\n\t"
        "addc.u32 %4, %4, 1;"
        : "+r"(h_[0]), "+r"(h_[1]), "+r"(h_[2]), "+r"(h_[3]), "+r"(h_[4])
        : "r"(block.x), "r"(block.y), "r"(block.z), "r"(block.w));
    // The top word comes first, so that what passes 2^130 can start the carries from the bottom.
    const std::uint64_t third = column(3, 0);
    const std::uint32_t top = (h_[4] * r_[0]) + static_cast<std::uint32_t>(third >> 32U);
    const std::uint64_t zeroth = column(0, 5 * (top >> 2U));
    const std::uint64_t first = column(1, zeroth >> 32U);
    const std::uint64_t second = column(2, first >> 32U);
    h_[0] = static_cast<std::uint32_t>(zeroth);
    h_[1] = static_cast<std::uint32_t>(first);
    h_[2] = static_cast<std::uint32_t>(second);
    asm("add.cc.u32 %0, %2, %3;\n\t"
        "addc.u32 %1, %4, 0;"
        : "=r"(h_[3]), "=r"(h_[4])
        : "r"(static_cast<std::uint32_t>(third)), "r"(static_cast<std::uint32_t>(second >> 32U)),
          "r"(top & 3U));
  }

  /// Good as a left factor.
  __device__ __forceinline__ Residue residue() const {
    return Residue::of({h_[0], h_[1], h_[2], h_[3]}, h_[4]);
  }

 private:
  /// The product's terms at 2^(32 i). The upper words of r are multiples of 4, so a term at 2^128
  /// or more comes back at 5/4 of its value. The one exception is h[4] r[0].
  __device__ __forceinline__ std::uint64_t column(int i, std::uint64_t sum) const {
#pragma unroll
    for (int j = 0; j < (i == 0 ? 4 : 5); ++j) {
      const std::uint32_t word = r_[(i + 4 - j) % 4];
      sum = multiply_add(h_[j], j <= i ? word : word + (word >> 2U), sum);
    }
    return sum;
  }

  std::uint32_t r_[4];
  std::uint32_t h_[5] = {};  // The last is at most 6.
};

}  // namespace tokenferry::record
