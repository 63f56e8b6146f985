#pragma once

#include "ep/cuda/resolve.cuh"
#include "ep/cuda/rows.cuh"

// The finish of a dispatch or a scatter. A block takes an arriving token: its first warp finds the
// token's rows in the batch, and then all copy it there.
namespace tokenferry::ep {

/// So many blocks share each expert's padding.
inline constexpr int kPaddingParts = 8;

struct TargetRows {
  std::int32_t rows[kMaxTopK];
  int count;
};

/// For the first warp.
__device__ inline void find_targets(const ReceiveArgs& args, std::int64_t number,
                                    TargetRows& found) {
  const int width = args.lists.shape.top_k;
  int row = -1;
  if (args.resolves) {
    row = resolve_in_warp(args.lists, number);
  } else {
    if (lane() < width) row = args.lists.targets[(number * width) + lane()];
    if (lane() >= list_length(row)) row = -1;
  }
  const unsigned having = __ballot_sync(kAllLanes, row >= 0);
  if (row >= 0) found.rows[__popc(having & lanes_below())] = row;
  if (lane() == 0) found.count = __popc(having);
}

__device__ inline void fill_rows(const ReceiveArgs& args, std::int64_t first, std::int64_t end,
                                 int step, std::uint32_t word) {
  for (std::int64_t row = first; row < end; row += step) {
#pragma unroll 1
    for (int i = 0; i < args.planes.count; ++i) fill_row(args.planes.items[i], row, word);
    if (threadIdx.x == 0 && args.row_values != nullptr)
      args.row_values[row] = __uint_as_float(word);
  }
}

/// Fills what no token does: the padding and the tail, or everything if the call has failed.
__device__ inline void fill_rest(const ReceiveArgs& args, bool failed) {
  const Tables& tables = args.lists.tables;
  const int experts = args.lists.shape.local();
  if (failed || args.zeroes_tail) {
    fill_rows(args, (failed ? 0 : tables.offsets[experts]) + blockIdx.x, args.rows, gridDim.x,
              failed ? ~0U : 0U);
  }
  if (failed || !args.zeroes_padding) return;
  for (int part = blockIdx.x; part < experts * kPaddingParts; part += gridDim.x) {
    const int expert = part / kPaddingParts;
    fill_rows(args, tables.offsets[expert] + tables.counts[expert] + (part % kPaddingParts),
              tables.offsets[expert + 1], kPaddingParts, 0);
  }
}

__device__ inline void copy_plane(const ReceiveArgs& args, int index, std::int64_t number,
                                  const TargetRows& to) {
  const PlaneArgs& plane = args.planes.items[index];
  const std::byte* from = args.source(plane, number);
  if (!args.transposes(index)) {
    copy_row(plane, from, to.count,
             [&](int j) { return plane.out + (to.rows[j] * plane.out_stride); });
    return;
  }
  const int words = args.scale_words();
  for (int item = threadIdx.x; item < to.count * words; item += blockDim.x) {
    args.write_scale_word(from, to.rows[item / words], item % words);
  }
}

/// `first_plane` returns how many planes it has dealt with.
template <class FirstPlane>
__device__ __forceinline__ void receive_tokens(const ReceiveArgs& args,
                                               const FirstPlane& first_plane) {
  __shared__ TargetRows targets;
  const bool failed = !args.resolves && args.signals.failed();
  if (args.resolves && blockIdx.x == gridDim.x - 1) {
    for (int expert = threadIdx.x; expert <= args.lists.shape.local(); expert += blockDim.x) {
      describe_expert(args.lists, expert);
      if (expert < args.lists.shape.local()) args.add_running_count(expert);
    }
  }
  for (std::int64_t number = blockIdx.x; number < args.lists.arrivals && !failed;
       number += gridDim.x) {
    if (warp() == 0) find_targets(args, number, targets);
    __syncthreads();
    if (targets.count > 0) {
#pragma unroll 1
      for (int i = first_plane(number, targets); i < args.planes.count; ++i) {
        copy_plane(args, i, number, targets);
      }
    }
    __syncthreads();
  }
  fill_rest(args, failed);
  signal_read(args.signals);
}

__global__ void __launch_bounds__(kRowThreads, 1)
    receive_rows(const __grid_constant__ ReceiveArgs args) {
  receive_tokens(args, [](std::int64_t, const TargetRows&) { return 0; });
}

using WarpDots = float[kMaxTopK][kRowThreads / kWarp];

/// Adds each warp's part of each target's dot product to `dots`, in a fixed order.
template <class Unit>
__device__ void weigh_row(const ReceiveArgs& args, const std::byte* from, const TargetRows& to,
                          WarpDots& dots) {
  const PlaneArgs& plane = args.planes.items[0];
  const auto units = static_cast<int>(plane.bytes / sizeof(Unit));
#pragma unroll 1
  for (int start = 0; start < units; start += kInFlight * blockDim.x) {
    const int first = start + threadIdx.x;
    Unit values[kInFlight];
    load_units(values, from, first, units);
#pragma unroll 1
    for (int j = 0; j < to.count; ++j) {
      const int row = to.rows[j];
      Unit others[kInFlight];
      load_units(others, args.others + (row * args.other_stride), first,
                 args.others != nullptr ? units : 0);
      const float weight = args.lists.weights[row];
      float dot = 0.0F;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
        for (int e = 0; e < Unit::kItems; ++e) {
          const float value = widen(values[i].items[e]);
          dot += value * widen(others[i].items[e]);
          others[i].items[e] = narrow<ElementOf<Unit>>(weight * value);
        }
      }
      store_units(plane.out + (row * plane.out_stride), others, first, units);
      dot = device::inclusive_sum(dot);
      if (lane() == kWarp - 1) dots[j][warp()] = start == 0 ? dot : dots[j][warp()] + dot;
    }
  }
}

__global__ void __launch_bounds__(kRowThreads, 1)
    receive_weighted(const __grid_constant__ ReceiveArgs args) {
  __shared__ WarpDots dots;
  const PlaneArgs& plane = args.planes.items[0];
  receive_tokens(args, [&](std::int64_t number, const TargetRows& to) {
    const auto bits =
        plane.low_bits() | reinterpret_cast<std::uint64_t>(args.others) | args.other_stride;
    with_pack(plane.dtype, bits, [&]<class Unit>(Unit) {
      weigh_row<Unit>(args, args.source(plane, number), to, dots);
    });
    __syncthreads();
    if (args.others != nullptr && threadIdx.x < to.count) {
      float dot = 0.0F;
      for (int from = 0; from < blockDim.x / kWarp; ++from) dot += dots[threadIdx.x][from];
      args.row_values[to.rows[threadIdx.x]] = dot;
    }
    return 1;
  });
}

}  // namespace tokenferry::ep
