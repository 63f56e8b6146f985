#pragma once

#include "ep/cuda/route.cuh"
#include "ep/cuda/signals.cuh"
#include "ep/static_layout.hpp"

// From counts and slots to the rows of a batch.
namespace tokenferry::ep {

/// A warp writes the entries that count into a list, in the order of its lanes, and ends it.
template <class Entry>
__device__ void write_list(Entry* list, int width, bool counts, Entry entry, Entry end) {
  const unsigned counting = __ballot_sync(kAllLanes, counts);
  if (counts) list[__popc(counting & lanes_below())] = entry;
  if (lane() == 0 && __popc(counting) < width) list[__popc(counting)] = end;
}

/// As `resolve_arrival`, with a lane for each slot. Returns the lane's row, or a negative number.
__device__ inline int resolve_in_warp(const ResolveArgs& args, std::int64_t number) {
  const Shape& shape = args.shape;
  const auto arrival = Arrival::numbered(number, shape.rank, shape.ranks());
  const Peer peer = args.tables.peers[arrival.source];
  const std::int64_t position = (arrival.token * shape.top_k) + lane();
  const bool came = arrival.token < peer.tokens;
  const Slot slot = came && lane() < shape.top_k ? peer.slots[position] : Slot{-1, -1, -1, 0.0F};
  const int row = row_of(args.tables, shape.first(), shape.local(), arrival.source, slot);
  if (row >= 0) describe_row(args, row, lane(), slot);
  write_list(args.targets + (number * shape.top_k), shape.top_k, row >= 0, row, -1);
  if (!came) return row;

  const Term end{0, -1, 0.0F};
  if (arrival.source == shape.rank || peer.first_relay >= 0) {
    Term* lists = arrival.source == shape.rank
                      ? args.totals
                      : args.relays + (std::int64_t{peer.first_relay} * shape.top_k);
    const Term term = term_of(args, arrival.source, position, slot, row);
    write_list(lists + (arrival.token * shape.top_k), shape.top_k, term.row >= 0, term, end);
    return row;
  }
  const bool leads = row != kElsewhere && slot.reply >= 0;
  if (shape.invariant) {
    if (leads) args.replies[peer.first_reply + slot.reply] = {shape.rank, row, 1.0F};
  } else if (const unsigned leaders = __ballot_sync(kAllLanes, leads); leaders != 0) {
    const int reply = peer.first_reply + __shfl_sync(kAllLanes, slot.reply, __ffs(leaders) - 1);
    write_list(args.replies + (std::int64_t{reply} * shape.top_k), shape.top_k, row >= 0,
               Term{shape.rank, row, slot.weight}, end);
  }
  return row;
}

inline constexpr int kLayoutThreads = 256;

/// One block, so that a wait for a late peer leaves the other SMs free.
__global__ void __launch_bounds__(kLayoutThreads)
    receive_static(const __grid_constant__ LayoutArgs args) {
  if (args.signals.on()) await_senders(args.signals);
  if (args.releases) signal_read(args.signals);
  if (!args.lays_out) return;
  const plan::Placement& placement = args.shape.placement;
  for (int expert = threadIdx.x; expert < placement.experts; expert += kLayoutThreads) {
    args.add_up(expert);
  }
  for (int rank = threadIdx.x; rank < placement.ranks; rank += kLayoutThreads) args.describe(rank);
  __syncthreads();
  // A warp scans each rank's experts.
  for (int rank = warp(); rank < placement.ranks; rank += kLayoutThreads / kWarp) {
    const int end = placement.first(rank + 1);
    int rows = 0;
    for (int expert = placement.first(rank) + lane(); expert - lane() < end; expert += kWarp) {
      const int room = expert < end ? args.room(expert) : 0;
      const int through = rows + device::inclusive_sum(room);
      if (expert < end && rank == args.shape.rank) args.place(expert, through - room);
      rows = __shfl_sync(kAllLanes, through, kWarp - 1);
    }
    if (lane() == 0) args.close(rank, rows);
  }
}

}  // namespace tokenferry::ep
