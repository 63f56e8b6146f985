#pragma once

#include "device/cuda/warp.cuh"
#include "ep/resolve.hpp"

// Routing is a stable counting sort of the slots, in three passes: each warp numbers the slots of
// its tile, the tiles' counts are added up, and each slot gets its tile's start. It uses no
// atomics, so the order never varies. One block does all three for a decode step.
namespace tokenferry::ep {

using device::kAllLanes;
using device::kWarp;
using device::lane;
using device::lanes_below;
using device::warp;

inline constexpr int kRouteWarps = 8;
inline constexpr int kRouteThreads = kRouteWarps * kWarp;

/// A warp takes a tile in steps of the whole tokens whose slots fit its lanes.
struct Tiling {
  static constexpr int kMostStepsInOneBlock = 8;
  static constexpr int kStepsOtherwise = 4;

  int step_tokens;
  int steps;
  int tiles;
  bool one_block;

  TF_HOST_DEVICE Tiling(int top_k, std::int64_t tokens) : step_tokens(kWarp / top_k) {
    const int all_steps = static_cast<int>((tokens + step_tokens - 1) / step_tokens);
    one_block = all_steps <= kRouteWarps * kMostStepsInOneBlock;
    steps = one_block ? (all_steps + kRouteWarps - 1) / kRouteWarps : kStepsOtherwise;
    tiles = one_block ? kRouteWarps : (all_steps + steps - 1) / steps;
  }
};

/// A lane's slot in one step.
struct LaneSlot {
  int k;
  int nth_token;  ///< Within the step.
  std::int64_t token;
  std::int64_t position;
  bool valid;
  unsigned token_lanes;

  __device__ LaneSlot(const RouteArgs& args, const Tiling& tiling, int tile, int step) {
    const int top_k = args.shape.top_k;
    k = lane() % top_k;
    nth_token = lane() / top_k;
    token = (((std::int64_t{tile} * tiling.steps) + step) * tiling.step_tokens) + nth_token;
    position = (token * top_k) + k;
    valid = nth_token < tiling.step_tokens && token < args.tokens;
    token_lanes = (kAllLanes >> (kWarp - top_k)) << (lane() - k);
  }

  /// The lanes of this token that have the same value.
  __device__ unsigned alike(int value) const {
    return __match_any_sync(kAllLanes, value) & token_lanes;
  }
  __device__ bool is_first(int value) const { return (alike(value) & lanes_below()) == 0; }
};

/// Counts each lane into its bin, and returns how many came before it; -1 for the bin -1.
__device__ inline int take_number(std::int32_t* counts, int bin) {
  const unsigned same = __match_any_sync(kAllLanes, bin);
  const int before = bin >= 0 ? counts[bin] : 0;
  __syncwarp();
  if (bin >= 0 && (same & lanes_below()) == 0) counts[bin] = before + __popc(same);
  __syncwarp();
  return bin >= 0 ? before + __popc(same & lanes_below()) : -1;
}

/// Leaves slots with numbers that count from their tile's start, and bad ids in the bad bin.
__device__ inline void number_tile(const RouteArgs& args, const Tiling& tiling, int tile) {
  const Shape& shape = args.shape;
  std::int32_t* counts = args.scratch + (std::int64_t{tile} * shape.bins());
  for (int bin = lane(); bin < shape.bins(); bin += kWarp) counts[bin] = 0;
  __syncwarp();
  for (int step = 0; step < tiling.steps; ++step) {
    const LaneSlot at(args, tiling, tile, step);
    int bin = at.valid ? bin_of(args, at.position, args.ids.id(at.token, at.k)) : -1;
    float weight = 0.0F;
    if (args.merges_repeats) {
      const unsigned same = at.alike(bin);
      if (bin != shape.bad_bin() && (same & lanes_below()) != 0) bin = -1;
      weight = __uint_as_float(same >> (lane() - at.k));
    } else if (bin >= 0) {
      weight = args.weights.weight(at.token, at.k);
    }
    const int owner = bin < 0 || bin == shape.bad_bin() ? -1 : shape.placement.owner(bin);
    const bool replies = (shape.invariant || at.is_first(owner)) && owner >= 0;
    const Slot slot{bin, take_number(counts, bin),
                    take_number(counts, replies ? shape.reply_bin(owner) : -1), weight};
    if (at.valid) args.slots[at.position] = slot;
    if (args.destinations != nullptr) {
      const int destination = owner >= 0 ? args.destinations[owner] : -1;
      const int row = take_number(counts, at.is_first(destination) && destination >= 0
                                              ? shape.destination_bin(destination)
                                              : -1);
      if (at.valid) args.destination_rows[at.position] = row;
    } else if (args.exports != nullptr) {
      const unsigned leaving = __ballot_sync(kAllLanes, owner >= 0 && owner != shape.rank);
      if (at.valid && at.k == 0) {
        args.exports[at.token] = (leaving & at.token_lanes) != 0 ? static_cast<int>(at.token) : -1;
      }
    }
  }
}

__device__ inline void write_count(const RouteArgs& args, int bin, int count) {
  if (bin == args.shape.tokens_bin()) count = static_cast<int>(args.tokens);
  args.counts[bin] = count;
  if (args.posted_counts != nullptr) args.posted_counts[bin] = count;
}

/// Needs each tile's start in place of its counts.
__device__ inline void finish_tile(const RouteArgs& args, const Tiling& tiling, int tile) {
  const Shape& shape = args.shape;
  const std::int32_t* starts = args.scratch + (std::int64_t{tile} * shape.bins());
  for (int step = 0; step < tiling.steps; ++step) {
    const LaneSlot at(args, tiling, tile, step);
    Slot slot = at.valid ? args.slots[at.position] : Slot{-1, -1, -1, 0.0F};
    if (slot.expert >= 0) slot.ordinal += starts[slot.expert];
    if (slot.expert == shape.bad_bin() && slot.ordinal == 0) {
      *args.first_bad = {at.position, args.ids.id(at.token, at.k)};
    }
    if (slot.expert < 0 || slot.expert == shape.bad_bin()) slot = {-1, -1, -1, 0.0F};
    const int owner = slot.expert >= 0 ? shape.placement.owner(slot.expert) : -1;
    if (slot.reply >= 0) slot.reply += starts[shape.reply_bin(owner)];
    if (at.valid) args.slots[at.position] = slot;
    if (at.valid && args.posted_slots != nullptr) args.posted_slots[at.position] = slot;
    if (args.destinations == nullptr) continue;

    int row = at.valid ? args.destination_rows[at.position] : -1;
    const unsigned leading = __ballot_sync(kAllLanes, row >= 0) & at.token_lanes;
    std::int32_t* exports = args.exports + (at.token * shape.most_destinations());
    if (row >= 0) {
      row += starts[shape.destination_bin(args.destinations[owner])];
      args.destination_rows[at.position] = row;
      exports[__popc(leading & lanes_below())] = export_row(args, slot.expert, row);
    }
    if (at.valid && at.k == 0 && __popc(leading) < shape.most_destinations())
      exports[__popc(leading)] = -1;
  }
}

/// For a block of kRouteThreads, where the tiling allows.
__device__ inline void route_in_block(const RouteArgs& args) {
  const Tiling tiling(args.shape.top_k, args.tokens);
  const int bins = args.shape.bins();
  number_tile(args, tiling, warp());
  __syncthreads();
  for (int bin = threadIdx.x; bin < bins; bin += kRouteThreads) {
    int counts[kRouteWarps];
#pragma unroll
    for (int tile = 0; tile < kRouteWarps; ++tile) counts[tile] = args.scratch[(tile * bins) + bin];
    int sum = 0;
#pragma unroll
    for (int tile = 0; tile < kRouteWarps; ++tile) {
      args.scratch[(tile * bins) + bin] = sum;
      sum += counts[tile];
    }
    write_count(args, bin, sum);
  }
  __syncthreads();
  finish_tile(args, tiling, warp());
}

__global__ void __launch_bounds__(kRouteThreads) route_few(const __grid_constant__ RouteArgs args) {
  route_in_block(args);
}

__global__ void __launch_bounds__(kRouteThreads)
    number_tiles(const __grid_constant__ RouteArgs args) {
  const Tiling tiling(args.shape.top_k, args.tokens);
  const int tile = (blockIdx.x * kRouteWarps) + warp();
  if (tile < tiling.tiles) number_tile(args, tiling, tile);
}

/// A warp scans one bin.
__global__ void __launch_bounds__(kRouteThreads)
    scan_tiles(const __grid_constant__ RouteArgs args) {
  const Tiling tiling(args.shape.top_k, args.tokens);
  const int bin = (blockIdx.x * kRouteWarps) + warp();
  if (bin >= args.shape.bins()) return;
  int sum = 0;
  for (int tile = lane(); tile - lane() < tiling.tiles; tile += kWarp) {
    std::int32_t* place = args.scratch + (std::int64_t{tile} * args.shape.bins()) + bin;
    const int count = tile < tiling.tiles ? *place : 0;
    const int through = sum + device::inclusive_sum(count);
    if (tile < tiling.tiles) *place = through - count;
    sum = __shfl_sync(kAllLanes, through, kWarp - 1);
  }
  if (lane() == 0) write_count(args, bin, sum);
}

__global__ void __launch_bounds__(kRouteThreads)
    finish_tiles(const __grid_constant__ RouteArgs args) {
  const Tiling tiling(args.shape.top_k, args.tokens);
  const int tile = (blockIdx.x * kRouteWarps) + warp();
  if (tile < tiling.tiles) finish_tile(args, tiling, tile);
}

}  // namespace tokenferry::ep
