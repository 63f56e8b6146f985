#pragma once

#include <cstdint>

// Marks code that GPU kernels and the CPU share.
#ifdef __CUDACC__
#define TF_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TF_HOST_DEVICE inline
#endif

namespace tokenferry {

TF_HOST_DEVICE constexpr std::int64_t divide_up(std::int64_t value, std::int64_t step) {
  return (value + step - 1) / step;
}

TF_HOST_DEVICE constexpr std::int64_t round_up(std::int64_t value, std::int64_t step) {
  return divide_up(value, step) * step;
}

}  // namespace tokenferry
