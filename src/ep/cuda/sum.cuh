#pragma once

#include "ep/cuda/route.cuh"
#include "ep/cuda/rows.cuh"
#include "ep/cuda/signals.cuh"

// Both halves of a combine. A block takes a list of terms.
namespace tokenferry::ep {

/// A thread loads so many units of so many terms at once, and then adds them in their order.
inline constexpr int kSumUnits = 2;
inline constexpr int kSumTerms = 4;

struct Addends {
  const std::byte* rows[kMaxTopK];
  float weights[kMaxTopK];
  int count;
};

template <class Unit>
__device__ void add_rows(const Addends& addends, std::byte* out, std::int64_t bytes) {
  const auto units = static_cast<int>(bytes / sizeof(Unit));
  const int count = addends.count;
#pragma unroll 1
  for (int first = threadIdx.x; first < units; first += kSumUnits * blockDim.x) {
    float sums[kSumUnits][Unit::kItems] = {};
#pragma unroll 1
    for (int term = 0; term < count; term += kSumTerms) {
      Unit values[kSumTerms][kSumUnits];
#pragma unroll
      for (int j = 0; j < kSumTerms; ++j) {
        load_units(values[j], addends.rows[term + j], first, term + j < count ? units : 0);
      }
#pragma unroll
      for (int j = 0; j < kSumTerms; ++j) {
        if (term + j >= count) break;
        const float weight = addends.weights[term + j];
#pragma unroll
        for (int i = 0; i < kSumUnits; ++i) {
#pragma unroll
          for (int e = 0; e < Unit::kItems; ++e) {
            sums[i][e] = add_product(sums[i][e], weight, widen(values[j][i].items[e]));
          }
        }
      }
    }
    Unit rounded[kSumUnits];
#pragma unroll
    for (int i = 0; i < kSumUnits; ++i) {
#pragma unroll
      for (int e = 0; e < Unit::kItems; ++e)
        rounded[i].items[e] = narrow<ElementOf<Unit>>(sums[i][e]);
    }
    store_units(out, rounded, first, units);
  }
}

__device__ inline void add_list(const SumArgs& args, std::int64_t list) {
  __shared__ Addends addends;
#pragma unroll 1
  for (int i = 0; i < args.planes.count; ++i) {
    const PlaneArgs& plane = args.planes.items[i];
    if (warp() == 0) {
      const Term term =
          lane() < args.width ? args.terms[(list * args.width) + lane()] : Term{0, -1, 0.0F};
      const int count = list_length(term.row);
      addends.rows[lane()] = lane() < count ? args.planes.row(plane, term.rank, term.row) : nullptr;
      addends.weights[lane()] = args.weighted && i == 0 ? term.weight : 1.0F;
      if (lane() == 0) addends.count = count;
    }
    __syncthreads();
    with_pack(plane.dtype, plane.low_bits(), [&]<class Unit>(Unit) {
      add_rows<Unit>(addends, args.out(plane, list), plane.bytes);
    });
    __syncthreads();
  }
}

/// Also the start of a static combine. Its replies take the destinations in turn, so that all links
/// work at once.
__global__ void __launch_bounds__(kRowThreads, 1) sum_rows(const __grid_constant__ SumArgs args) {
  for (std::int64_t slot = (std::int64_t{blockIdx.x} * blockDim.x) + threadIdx.x;
       slot < args.late.tokens * args.late.top_k; slot += std::int64_t{gridDim.x} * blockDim.x) {
    args.late.apply(slot);
  }
  const int destinations = args.signals.ranks - 1;
  std::int64_t items = args.lists;
  if (args.live != nullptr) {
    int most = 0;
    for (int destination = lane(); destination < destinations; destination += kWarp)
      most = max(most, args.live[destination]);
    items = std::int64_t{__reduce_max_sync(kAllLanes, most)} * destinations;
    if (!await_readers(args.signals)) items = 0;
  }
  for (std::int64_t item = blockIdx.x; item < items; item += gridDim.x) {
    const auto turn = static_cast<int>(item);
    const std::int64_t list =
        args.live != nullptr ? (turn % destinations * args.run) + (turn / destinations) : item;
    if (args.wanted(list)) add_list(args, list);
  }
  signal_sent(args.signals);
}

/// The finish of a static combine.
__global__ void __launch_bounds__(kRowThreads, 1) sum_static(const __grid_constant__ SumArgs args) {
  const unsigned blocks = await_senders_together(args.signals);
  const bool failed = blocks > 0 && args.signals.failed();
  for (std::int64_t list = blocks == 1 ? 0 : blockIdx.x; blocks > 0 && list < args.lists;
       list += blocks) {
    if (!failed) add_list(args, list);
    for (int i = 0; failed && i < args.planes.count; ++i) fill_row(args.planes.items[i], list, ~0U);
  }
  signal_read(args.signals);
}

}  // namespace tokenferry::ep
