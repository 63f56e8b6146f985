#pragma once

#include <cstdint>

namespace tokenferry::device {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffU;

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarp); }
__device__ __forceinline__ int warp() { return static_cast<int>(threadIdx.x / kWarp); }
__device__ __forceinline__ unsigned lanes_below() { return (1U << lane()) - 1; }

/// The sum of `value` over this lane and all below it.
template <class Number>
__device__ __forceinline__ Number inclusive_sum(Number value) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const Number below = __shfl_up_sync(kAllLanes, value, step);
    if (lane() >= step) value += below;
  }
  return value;
}

}  // namespace tokenferry::device
