#pragma once

#include <cstdint>

#include "device/cuda/grid.hpp"
#include "record/format.hpp"

// The arithmetic of ChaCha20 and Poly1305 for one thread. Nothing branches on a secret.
namespace tokenferry::record {

using device::Wide;

TF_HOST_DEVICE void mix(std::uint32_t& sum, std::uint32_t addend, std::uint32_t& turned,
                        unsigned bits) {
  sum += addend;
  turned ^= sum;
  turned = (turned << bits) | (turned >> (32U - bits));
}

TF_HOST_DEVICE void quarter_round(std::uint32_t& a, std::uint32_t& b, std::uint32_t& c,
                                  std::uint32_t& d) {
  mix(a, b, d, 16);
  mix(c, d, b, 12);
  mix(a, b, d, 8);
  mix(c, d, b, 7);
}

struct KeyStream {
  std::uint32_t words[16];
};

TF_HOST_DEVICE KeyStream chacha20_block(const std::uint32_t* key, Nonce nonce,
                                        std::uint32_t counter) {
  const KeyStream start{{0x61707865, 0x3320646e, 0x79622d32, 0x6b206574, key[0], key[1], key[2],
                         key[3], key[4], key[5], key[6], key[7], counter, nonce.words[0],
                         nonce.words[1], nonce.words[2]}};
  KeyStream state = start;
  std::uint32_t* x = state.words;
  TF_UNROLL
  for (int round = 0; round < 20; ++round) {
    const int slant = round % 2;  // Columns, then diagonals.
    TF_UNROLL
    for (int i = 0; i < 4; ++i) {
      quarter_round(x[i], x[4 + ((i + slant) % 4)], x[8 + ((i + (2 * slant)) % 4)],
                    x[12 + ((i + (3 * slant)) % 4)]);
    }
  }
  TF_UNROLL
  for (int i = 0; i < 16; ++i) x[i] += start.words[i];
  return state;
}

/// A number modulo 2^130 - 5, in limbs of 26 bits. A product's limbs are under 2^26 + 2^13, and
/// the sum of up to eight such numbers may be the left factor of the next.
struct Residue {
  static constexpr std::uint32_t kMask = (1U << 26U) - 1;

  std::uint32_t limbs[5];

  /// Sixteen bytes, with `top` as bit 128.
  TF_HOST_DEVICE static Residue of(Wide block, std::uint32_t top) {
    const std::uint32_t* w = block.items;
    return {{w[0] & kMask, ((w[0] >> 26U) | (w[1] << 6U)) & kMask,
             ((w[1] >> 20U) | (w[2] << 12U)) & kMask, ((w[2] >> 14U) | (w[3] << 18U)) & kMask,
             (w[3] >> 8U) | (top << 24U)}};
  }

  TF_HOST_DEVICE Residue operator+(Residue other) const {
    TF_UNROLL
    for (int i = 0; i < 5; ++i) other.limbs[i] += limbs[i];
    return other;
  }

  TF_HOST_DEVICE Residue operator*(Residue other) const {
    Residue product{};
    std::uint64_t carry = 0;
    TF_UNROLL
    for (int i = 0; i < 5; ++i) {
      TF_UNROLL
      for (int j = 0; j < 5; ++j) {  // What passes 2^130 comes back five times over.
        const std::uint32_t factor = other.limbs[(i + 5 - j) % 5] * (j <= i ? 1U : 5U);
        carry += std::uint64_t{limbs[j]} * factor;
      }
      product.limbs[i] = static_cast<std::uint32_t>(carry) & kMask;
      carry >>= 26U;
    }
    carry = product.limbs[0] + (5 * carry);
    product.limbs[0] = static_cast<std::uint32_t>(carry) & kMask;
    product.limbs[1] += static_cast<std::uint32_t>(carry >> 26U);
    return product;
  }

  /// The low 128 bits of the fully reduced number plus `pad`.
  [[nodiscard]] TF_HOST_DEVICE Tag finish(Wide pad) const {
    // After this product the number is under twice the modulus, so one subtraction reduces it: add
    // 5 and drop bit 130, exactly if that sum reaches bit 130.
    const Residue small = *this * Residue{{1, 0, 0, 0, 0}};
    std::uint32_t over = 5;
    TF_UNROLL
    for (const std::uint32_t limb : small.limbs) over = (over + limb) >> 26U;
    Tag tag{};
    std::uint64_t sum = std::uint64_t{small.limbs[0]} + (5 * over);
    TF_UNROLL
    for (unsigned i = 0; i < 4; ++i) {
      sum += (std::uint64_t{small.limbs[i + 1]} << (26 - (6 * i))) + pad.items[i];
      tag.words[i] = static_cast<std::uint32_t>(sum);
      sum >>= 32U;
    }
    return tag;
  }
};

}  // namespace tokenferry::record
