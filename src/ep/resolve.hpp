#pragma once

#include "ep/tables.hpp"

// The index arithmetic of a dispatch, one item at a time, for every device.
namespace tokenferry::ep {

/// The bin of an id: its expert's, the bad one, or -1 for no expert.
TF_HOST_DEVICE int bin_of(const Shape& shape, std::int64_t id) {
  if (id >= 0 && id < shape.placement.experts) return static_cast<int>(id);
  return id == -1 ? -1 : shape.bad_bin();
}

/// Lists where one arriving token goes, and what this rank will send back for it.
TF_HOST_DEVICE void place_arrival(const ResolveArgs& args, std::int64_t number, Arrival arrival) {
  const Shape& shape = args.shape;
  const Peer peer = args.peers[arrival.source];
  const int first = shape.placement.first(shape.rank);
  const int local = shape.placement.count(shape.rank);
  const int slots = arrival.token < peer.tokens ? shape.top_k : 0;
  std::int32_t* targets = args.targets + (number * shape.top_k);
  Term* reply = nullptr;
  int found = 0;
  for (int k = 0; k < slots; ++k) {
    const Slot slot = peer.slots[(arrival.token * shape.top_k) + k];
    if (slot.expert < first || slot.expert >= first + local) continue;
    const int row = args.first_rows[(arrival.source * local) + slot.expert - first] + slot.ordinal;
    args.batch_weights[row] = slot.weight;
    targets[found] = row;
    if (arrival.source != shape.rank) {
      if (shape.invariant) {
        args.replies[peer.first_reply + slot.reply] = {shape.rank, row, 1.0F};
      } else {
        if (found == 0) {
          reply = args.replies + (std::int64_t{peer.first_reply + slot.reply} * shape.top_k);
        }
        reply[found] = {shape.rank, row, slot.weight};
      }
    }
    ++found;
  }
  if (found == shape.top_k) return;
  targets[found] = -1;
  if (reply != nullptr) reply[found] = {0, -1, 0.0F};
}

/// Lists the terms of one of this rank's tokens, in slot order: local rows and others' replies.
TF_HOST_DEVICE void list_total(const ResolveArgs& args, std::int64_t token) {
  const Shape& shape = args.shape;
  const int first = shape.placement.first(shape.rank);
  const int local = shape.placement.count(shape.rank);
  const Slot* slots = args.peers[shape.rank].slots + (token * shape.top_k);
  Term* terms = args.totals + (token * shape.top_k);
  int found = 0;
  for (int k = 0; k < shape.top_k; ++k) {
    const Slot slot = slots[k];
    if (slot.expert >= first && slot.expert < first + local) {
      const int row = args.first_rows[(shape.rank * local) + slot.expert - first] + slot.ordinal;
      terms[found++] = {shape.rank, row, slot.weight};
    } else if (slot.reply >= 0) {
      terms[found++] = {shape.placement.owner(slot.expert), slot.reply,
                        shape.invariant ? slot.weight : 1.0F};
    }
  }
  if (found < shape.top_k) terms[found] = {0, -1, 0.0F};
}

/// The number of independent items in a resolve: arrivals, own tokens and offsets.
TF_HOST_DEVICE std::int64_t resolve_items(const ResolveArgs& args) {
  return args.arrivals + args.tokens + args.shape.placement.count(args.shape.rank) + 1;
}

TF_HOST_DEVICE void resolve_item(const ResolveArgs& args, std::int64_t item) {
  const Shape& shape = args.shape;
  if (item < args.arrivals) {
    place_arrival(args, item, Arrival::numbered(item, shape.rank, shape.placement.ranks));
  } else if (item < args.arrivals + args.tokens) {
    list_total(args, item - args.arrivals);
  } else {
    const auto expert = item - args.arrivals - args.tokens;
    args.batch_offsets[expert] = args.offsets[expert];
    if (expert < shape.placement.count(shape.rank)) args.batch_counts[expert] = args.counts[expert];
  }
}

}  // namespace tokenferry::ep
