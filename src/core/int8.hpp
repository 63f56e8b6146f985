#pragma once

#include <cstdint>

#include "core/floats.hpp"

// INT8 rows are symmetric, and a whole row shares a scale, as on Ascend NPUs.
namespace tokenferry {

/// The scale that takes the `largest` magnitude to 127.
TF_HOST_DEVICE float int8_scale(std::uint32_t largest) {
  constexpr std::uint32_t kInfinity = 0x7f800000U;
  if (largest >= kInfinity) return same_bits<float>(kInfinity);
  const float scale = same_bits<float>(largest) / 127.0F;
  return scale < 0x1p-126F ? 0x1p-126F : scale;
}

/// Floats near this one are 1 apart, so adding it leaves the nearest integer in the low bits.
inline constexpr float kRoundsToInteger = 0x1.8p23F;

/// For a value that `int8_scale` has brought into range. A NaN gives 0.
TF_HOST_DEVICE std::uint8_t narrow_to_int8(float value) {
  if (magnitude(value) > 0x7f800000U) return 0;
  return static_cast<std::uint8_t>(same_bits<std::uint32_t>(value + kRoundsToInteger));
}

}  // namespace tokenferry
