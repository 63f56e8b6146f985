#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "core/host_device.hpp"

// The narrow floating types as bits. Every conversion rounds to nearest, ties to even.
namespace tokenferry {

struct BFloat16 {
  std::uint16_t bits;
};

struct Float16 {
  std::uint16_t bits;
};

template <class To, class From>
TF_HOST_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

TF_HOST_DEVICE float widen(float value) { return value; }

TF_HOST_DEVICE float widen(BFloat16 value) {
  return same_bits<float>(std::uint32_t{value.bits} << 16U);
}

TF_HOST_DEVICE float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const std::uint32_t sign = (value.bits & 0x8000U) << 16U;
  const std::uint32_t rest = value.bits & 0x7fffU;
  if (rest >= 0x7c00U) return same_bits<float>(sign | 0x7f800000U | (rest << 13U));
  if (rest >= 0x0400U) return same_bits<float>(sign | ((rest << 13U) + (112U << 23U)));
  return same_bits<float>(sign | same_bits<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F));
#endif
}

template <class Element>
TF_HOST_DEVICE Element narrow(float value);

template <>
TF_HOST_DEVICE float narrow<float>(float value) {
  return value;
}

template <>
TF_HOST_DEVICE BFloat16 narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const auto bits = same_bits<std::uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return {0x7fff};
  return {static_cast<std::uint16_t>((bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U)};
#endif
}

template <>
TF_HOST_DEVICE Float16 narrow<Float16>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const auto bits = same_bits<std::uint32_t>(value);
  const std::uint32_t sign = (bits >> 16U) & 0x8000U;
  const std::uint32_t rest = bits & 0x7fffffffU;
  if (rest > 0x7f800000U) return {0x7fff};
  std::uint32_t half = 0x7c00U;
  if (rest < (113U << 23U)) {
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so this addition rounds.
    half = same_bits<std::uint32_t>(same_bits<float>(rest) + 0.5F) - 0x3f000000U;
  } else if (rest < (143U << 23U)) {
    half = (rest - (112U << 23U) + 0xfffU + ((rest >> 13U) & 1U)) >> 13U;
  }
  return {static_cast<std::uint16_t>(sign | half)};
#endif
}

// FP8 is E4M3 without infinities. A run of kScaledRun values shares a scale.
inline constexpr int kScaledRun = 128;

/// Orders values by magnitude, with NaN above all.
TF_HOST_DEVICE std::uint32_t magnitude(float value) {
  return same_bits<std::uint32_t>(value) & 0x7fffffffU;
}

/// The scale that takes the `largest` magnitude to 448, or the next power of two above that scale.
TF_HOST_DEVICE float fp8_scale(std::uint32_t largest, bool power_of_two) {
  constexpr std::uint32_t kSmallest = 1U << 23U;  // Of the normal floats.
  constexpr std::uint32_t kInfinity = 0x7f800000U;
  if (largest >= kInfinity) return same_bits<float>(kInfinity);
  const auto bits = same_bits<std::uint32_t>(same_bits<float>(largest) / 448.0F);
  if (bits < kSmallest) return same_bits<float>(kSmallest);
  return same_bits<float>(power_of_two ? (bits + kSmallest - 1) & kInfinity : bits);
}

/// For a value that `fp8_scale` has brought into range, or a NaN.
TF_HOST_DEVICE std::uint8_t narrow_to_fp8(float value) {
  const std::uint32_t rest = magnitude(value);
  if (rest > 0x7f800000U) return 0x7f;
  // Floats near 2^14 are 2^-9 apart, as subnormal E4M3 values are, so that addition rounds.
  const std::uint32_t bits =
      rest < (121U << 23U)
          ? same_bits<std::uint32_t>(same_bits<float>(rest) + 0x1p14F) - (141U << 23U)
          : (rest - (120U << 23U) + 0x7ffffU + ((rest >> 20U) & 1U)) >> 20U;
  return static_cast<std::uint8_t>(bits | ((same_bits<std::uint32_t>(value) >> 24U) & 0x80U));
}

/// `sum + weight * value`, rounded twice. Never fusing the two keeps the bits the same on every
/// device and instruction set; the host build has -ffp-contract=off.
TF_HOST_DEVICE float add_product(float sum, float weight, float value) {
#ifdef __CUDA_ARCH__
  return __fadd_rn(sum, __fmul_rn(weight, value));
#else
  return sum + (weight * value);
#endif
}

}  // namespace tokenferry
