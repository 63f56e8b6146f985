#pragma once

#include <cstddef>

#include "record/cuda/block.cuh"

// Reads and writes a segment's raw bytes, wherever they are. A `Map` says where:
//
//   std::uint32_t step;                     from `access_step`
//   std::byte* address(std::uint32_t at);   of a byte; null past the end, or to leave it out
//
// What has no address reads as zero.
namespace tokenferry::record {

/// Raw bytes that come in lines of this size cost one address a thread, and not one a group.
constexpr std::uint32_t kLine = kSegmentBytes / kBlockThreads;

/// The widest access that fits. `sizes` is the OR of the lengths of all contiguous stretches, and
/// `addresses` that of their addresses.
TF_HOST_DEVICE constexpr std::uint32_t access_step(std::uint64_t addresses, std::uint64_t sizes) {
  if ((addresses | sizes) % kUnit != 0) return (addresses | sizes) % 2 == 0 ? 2 : 1;
  return sizes % kLine == 0 ? kLine : kUnit;
}

/// Writes `produce(group)` for each of the thread's groups, looking up every address.
template <class Map, class Produce>
__device__ __forceinline__ void scatter_by_steps(const Map& map, std::uint32_t raw_bytes,
                                                 Produce produce) {
  const std::uint32_t step = map.step;
#pragma unroll 1
  for (std::uint32_t group = threadIdx.x; group * kUnit < raw_bytes; group += kBlockThreads) {
    uint4 rest = produce(group);
#pragma unroll 1
    for (std::uint32_t at = 0; at < kUnit; at += step) {
      if (std::byte* to = map.address((group * kUnit) + at); to == nullptr) {
      } else if (step == 1) {
        *to = static_cast<std::byte>(rest.x);
      } else if (step == 2) {
        *reinterpret_cast<std::uint16_t*>(to) = rest.x;
      } else {
        __stwb(reinterpret_cast<uint4*>(to), rest);
      }
      rest = {__funnelshift_r(rest.x, rest.y, 8 * step), __funnelshift_r(rest.y, rest.z, 8 * step),
              __funnelshift_r(rest.z, rest.w, 8 * step), __funnelshift_r(rest.w, 0, 8 * step)};
    }
  }
}

/// Shared memory with the address of each line of a segment.
class LineTable {
 public:
  /// Before a barrier.
  template <class Map>
  __device__ __forceinline__ void fill(const Map& map) {
    if (map.step == kLine) lines_[threadIdx.x] = map.address(threadIdx.x * kLine);
  }

  template <class Map, class Produce>
  __device__ __forceinline__ void scatter(const Map& map, std::uint32_t raw_bytes,
                                          Produce produce) const {
    if (map.step != kLine) return scatter_by_steps(map, raw_bytes, produce);
#pragma unroll
    for (int turn = 0; turn < kThreadGroups; ++turn) {
      if (uint4* line = own_line(turn)) __stwb(line + own_place(), produce(own_group(turn)));
    }
  }

  /// Each thread copies its own groups.
  template <class Map>
  __device__ __forceinline__ void gather(const Map& map, std::uint32_t raw_bytes, uint4* to) const {
    if (map.step != kLine) return gather_by_steps(map, raw_bytes, to);
    uint4 groups[kThreadGroups] = {};  // All loads are in flight together.
#pragma unroll
    for (int turn = 0; turn < kThreadGroups; ++turn) {
      if (const uint4* line = own_line(turn)) groups[turn] = __ldcg(line + own_place());
    }
#pragma unroll
    for (int turn = 0; turn < kThreadGroups; ++turn) to[own_group(turn)] = groups[turn];
  }

 private:
  static constexpr std::uint32_t kLineGroups = kLine / kUnit;

  __device__ __forceinline__ static std::uint32_t own_place() { return threadIdx.x % kLineGroups; }
  __device__ __forceinline__ uint4* own_line(int turn) const {
    std::byte* const* first = lines_ + (threadIdx.x / kLineGroups);
    return reinterpret_cast<uint4*>(first[turn * (kBlockThreads / kLineGroups)]);
  }

  template <class Map>
  __device__ __forceinline__ static void gather_by_steps(const Map& map, std::uint32_t raw_bytes,
                                                         uint4* to) {
    const std::uint32_t step = map.step;
#pragma unroll 1
    for (std::uint32_t group = threadIdx.x; group * kUnit < raw_bytes; group += kBlockThreads) {
      to[group] = {};
#pragma unroll 1
      for (std::uint32_t at = group * kUnit; at < (group + 1) * kUnit; at += step) {
        if (const std::byte* from = map.address(at); from == nullptr) {
        } else if (step == 1) {
          reinterpret_cast<std::byte*>(to)[at] = *from;
        } else if (step == 2) {
          reinterpret_cast<std::uint16_t*>(to)[at / 2] =
              *reinterpret_cast<const std::uint16_t*>(from);
        } else {
          to[group] = __ldcg(reinterpret_cast<const uint4*>(from));
        }
      }
    }
  }

  std::byte* lines_[kBlockThreads];
};

}  // namespace tokenferry::record
