#pragma once

#include <cuda_fp8.h>

#include "core/int8.hpp"
#include "ep/cuda/route.cuh"
#include "ep/cuda/rows.cuh"
#include "ep/cuda/signals.cuh"

// The start of a dispatch or a scatter. In a static exchange, where a token goes depends on its ids
// alone, so one block routes while the others push rows.
namespace tokenferry::ep {

/// Where a block writes one token's row.
struct Destinations {
  std::byte* rows[kMaxTopK + 1];
  int count;
};

/// The rank to which a lane's slot of the token goes, or -1.
__device__ inline int lane_owner(const SendArgs& args, std::int64_t token) {
  const Shape& shape = args.route.shape;
  const bool mine = lane() < shape.top_k;
  if (args.routes) {
    const std::int64_t id = mine ? args.route.ids.id(token, lane()) : -1;
    return id >= 0 && id < args.route.experts ? shape.placement.owner(static_cast<int>(id)) : -1;
  }
  const Term term = mine ? args.totals[(token * shape.top_k) + lane()] : Term{0, -1, 0.0F};
  return lane() < list_length(term.row) ? term.rank : -1;
}

/// For the first warp.
__device__ inline void find_destinations(const SendArgs& args, std::int64_t token,
                                         Destinations& found) {
  const std::int64_t stride = args.planes.sent_stride;
  std::byte* row = nullptr;
  if (args.signals.on()) {
    const int owner = lane_owner(args, token);
    const bool leaves = owner >= 0 && owner != args.signals.rank;
    const int copy = !leaves ? -1 : args.signals.one_copy ? 0 : owner;
    if ((__match_any_sync(kAllLanes, copy) & lanes_below()) == 0 && leaves) {
      row = args.signals.links[owner].rows + (token * stride);
    }
  } else if (args.outbox != nullptr) {
    const int place = lane() < args.width ? args.exports[(token * args.width) + lane()] : -1;
    if (lane() < list_length(place)) row = args.outbox + (place * stride);
  }
  const unsigned having = __ballot_sync(kAllLanes, row != nullptr);
  if (row != nullptr) found.rows[__popc(having & lanes_below())] = row;
  if (lane() != 0) return;
  if (args.own != nullptr) found.rows[__popc(having)] = args.own + (token * stride);
  found.count = __popc(having) + (args.own != nullptr ? 1 : 0);
}

__device__ __forceinline__ std::uint32_t two_codes(float low, float high) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
#else
  return narrow_to_fp8(low) | narrow_to_fp8(high) << 8;
#endif
}

/// A row's values from `first` on, with zeros past its end. Returns the largest magnitude.
template <class Unit>
__device__ __forceinline__ std::uint32_t load_values(float (&values)[kWide], const std::byte* row,
                                                     int first, int columns) {
#pragma unroll
  for (int i = 0; i < kWide; i += Unit::kItems) {
    const Unit unit =
        first + i < columns ? load_unit<Unit>(row, (first + i) / Unit::kItems) : Unit{};
#pragma unroll
    for (int e = 0; e < Unit::kItems; ++e) values[i + e] = widen(unit.items[e]);
  }
  std::uint32_t largest = 0;
#pragma unroll
  for (const float value : values) largest = max(largest, magnitude(value));
  return largest;
}

/// A thread takes kWide values, so that its codes are one store, and a few lanes share a scale.
template <class Unit>
__device__ void quantise_row(const SendArgs& args, const std::byte* from, const Destinations& to) {
  const auto columns = static_cast<int>(args.planes.items[0].bytes / sizeof(ElementOf<Unit>));
#pragma unroll 1
  for (int start = 0; start < columns; start += kWide * blockDim.x) {
    const int first = start + (kWide * threadIdx.x);
    float values[kWide];
    std::uint32_t largest = load_values<Unit>(values, from, first, columns);
#pragma unroll
    for (int step = 1; step < kScaledRun / kWide; step *= 2) {
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, step));
    }
    const float scale = fp8_scale(largest, args.power_of_two);
    Pack<std::uint16_t, kWide / 2> codes;
#pragma unroll
    for (int i = 0; i < kWide / 2; ++i) {
      codes.items[i] = two_codes(values[2 * i] / scale, values[(2 * i) + 1] / scale);
    }
#pragma unroll 1
    for (int j = 0; j < to.count && first < columns; ++j) {
      store_unit(to.rows[j], first / kWide, codes);
      if (first % kScaledRun == 0)
        store_unit(to.rows[j] + args.scales_at, first / kScaledRun, scale);
    }
  }
}

/// The whole block shares the scale, so it reads the row twice; the second time from the cache.
template <class Unit>
__device__ void quantise_row_to_int8(const SendArgs& args, const std::byte* from,
                                     const Destinations& to, std::uint32_t* largest_of_warps) {
  const auto columns = static_cast<int>(args.planes.items[0].bytes / sizeof(ElementOf<Unit>));
  float values[kWide];
  std::uint32_t largest = 0;
#pragma unroll 1
  for (int first = kWide * threadIdx.x; first < columns; first += kWide * blockDim.x) {
    largest = max(largest, load_values<Unit>(values, from, first, columns));
  }
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, step));
  }
  if (lane() == 0) largest_of_warps[warp()] = largest;
  __syncthreads();
#pragma unroll 1
  for (unsigned i = 0; i < blockDim.x / kWarp; ++i) largest = max(largest, largest_of_warps[i]);
  const float scale = int8_scale(largest);
#pragma unroll 1
  for (int first = kWide * threadIdx.x; first < columns; first += kWide * blockDim.x) {
    load_values<Unit>(values, from, first, columns);
    Pack<std::uint8_t, kWide> codes;
#pragma unroll
    for (int i = 0; i < kWide; ++i) codes.items[i] = narrow_to_int8(values[i] / scale);
#pragma unroll 1
    for (int j = 0; j < to.count; ++j) {
      store_unit(to.rows[j], first / kWide, codes);
      if (first == 0) store_unit(to.rows[j] + args.scales_at, 0, scale);
    }
  }
}

/// For one block: routes the tokens unless there are too many, and gives the peers the result.
__device__ inline void send_routing(const SendArgs& args, bool free) {
  const RouteArgs& route = args.route;
  if (Tiling(route.shape.top_k, route.tokens).one_block) route_in_block(route);
  if (!args.signals.on() || !free) return;
  __syncthreads();
  for (int destination = 0; destination < (args.signals.one_copy ? 1 : args.signals.ranks - 1);
       ++destination) {
    const Link link = args.signals.links[args.signals.peer(destination)];
    for (int bin = threadIdx.x; bin < route.shape.bins(); bin += kRouteThreads) {
      link.counts[bin] = route.counts[bin];
    }
    for (int slot = threadIdx.x; slot < route.tokens * route.shape.top_k; slot += kRouteThreads) {
      link.slots[slot] = route.slots[slot];
    }
  }
}

template <class SendRow>
__device__ __forceinline__ void send_tokens(const SendArgs& args, const SendRow& send_row) {
  __shared__ Destinations destinations;
  const unsigned routers = args.routes ? 1 : 0;
  const bool free = await_readers(args.signals);
  if (blockIdx.x < routers) {
    send_routing(args, free);
  } else if (free) {
    for (std::int64_t token = blockIdx.x - routers; token < args.tokens;
         token += gridDim.x - routers) {
      if (warp() == 0) find_destinations(args, token, destinations);
      __syncthreads();
      if (destinations.count > 0) send_row(token, destinations);
      __syncthreads();
    }
  }
  signal_sent(args.signals);
}

__global__ void __launch_bounds__(kRowThreads, 1) send_rows(const __grid_constant__ SendArgs args) {
  send_tokens(args, [&](std::int64_t token, const Destinations& to) {
#pragma unroll 1
    for (int i = 0; i < args.planes.count; ++i) {
      const PlaneArgs& plane = args.planes.items[i];
      copy_row(plane, plane.data + (token * plane.stride), to.count,
               [&](int j) { return to.rows[j] + plane.at; });
    }
  });
}

__global__ void __launch_bounds__(kRowThreads, 1) send_fp8(const __grid_constant__ SendArgs args) {
  const PlaneArgs& plane = args.planes.items[0];
  send_tokens(args, [&](std::int64_t token, const Destinations& to) {
    with_pack(plane.dtype, plane.low_bits(), [&]<class Unit>(Unit) {
      quantise_row<Unit>(args, plane.data + (token * plane.stride), to);
    });
  });
}

__global__ void __launch_bounds__(kRowThreads, 1) send_int8(const __grid_constant__ SendArgs args) {
  __shared__ std::uint32_t largest_of_warps[kRowThreads / kWarp];
  const PlaneArgs& plane = args.planes.items[0];
  send_tokens(args, [&](std::int64_t token, const Destinations& to) {
    with_pack(plane.dtype, plane.low_bits(), [&]<class Unit>(Unit) {
      quantise_row_to_int8<Unit>(args, plane.data + (token * plane.stride), to, largest_of_warps);
    });
  });
}

}  // namespace tokenferry::ep
