#pragma once

#include <cstdint>

#include "device/cuda/warp.cuh"
#include "record/format.hpp"

// A block works on one segment at a time. A *group* is 16 raw bytes, which are eight BF16 values.
namespace tokenferry::record {

constexpr int kBlockThreads = 256;
constexpr int kBlockWarps = kBlockThreads / device::kWarp;
constexpr int kSegmentGroups = kSegmentBytes / kUnit;
constexpr int kThreadGroups = kSegmentGroups / kBlockThreads;

/// Neighbouring threads take neighbouring groups.
__device__ __forceinline__ std::uint32_t own_group(int turn) {
  return threadIdx.x + (turn * kBlockThreads);
}

/// Copies a struct of 16 bytes in one access, which the compiler would split by its fields.
template <class To, class From>
__device__ __forceinline__ void copy_unit(To& to, const From& from) {
  static_assert(sizeof(To) == kUnit && sizeof(From) == kUnit);
  reinterpret_cast<uint4&>(to) = reinterpret_cast<const uint4&>(from);
}

/// Starts a copy from global to shared memory, which takes no register.
__device__ __forceinline__ void start_copy(uint4* to, const uint4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(to))), "l"(from)
               : "memory");
}

/// Waits for the copies that this thread has started.
__device__ __forceinline__ void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Shared memory for one reduction over a block. Each method has a barrier.
struct BlockReduction {
  std::uint32_t by_warp[kBlockWarps];

  __device__ __forceinline__ std::uint32_t sum(std::uint32_t value) {
    const std::uint32_t own = __reduce_add_sync(device::kAllLanes, value);
    return __reduce_add_sync(device::kAllLanes, trade(own, kBlockWarps));
  }

  __device__ __forceinline__ std::uint32_t max(std::uint32_t value) {
    const std::uint32_t own = __reduce_max_sync(device::kAllLanes, value);
    return __reduce_max_sync(device::kAllLanes, trade(own, kBlockWarps));
  }

  /// The sum over all threads before this one.
  __device__ __forceinline__ std::uint32_t exclusive_sum(std::uint32_t value) {
    const std::uint32_t within = device::inclusive_sum(value);
    return within - value + __reduce_add_sync(device::kAllLanes, trade(within, device::warp()));
  }

 private:
  /// Gives each of the first `warps` lanes the value of that warp's last lane, and the others 0.
  __device__ __forceinline__ std::uint32_t trade(std::uint32_t value, int warps) {
    if (device::lane() == device::kWarp - 1) by_warp[device::warp()] = value;
    __syncthreads();
    return device::lane() < warps ? by_warp[device::lane()] : 0;
  }
};

}  // namespace tokenferry::record
