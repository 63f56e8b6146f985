#pragma once

#include "ep/kernel_arguments.hpp"

// The index arithmetic of a dispatch, for every device.
namespace tokenferry::ep {

/// The bin of the id at `position`: its expert's, the bad one, or -1 for no expert.
TF_HOST_DEVICE int bin_of(const RouteArgs& args, std::int64_t position, std::int64_t id) {
  if (id < 0 || id >= args.experts) return id == -1 ? -1 : args.shape.bad_bin();
  if (args.copies == nullptr) return static_cast<int>(id);
  const int first = args.first_copy[id];
  const int count = args.first_copy[id + 1] - first;
  // Each rank deals its slots round the copies, and starts at a different one.
  const int turn = count == 1 ? 0 : (args.slots[position].ordinal % count) + args.shape.rank;
  return args.copies[first + (turn % count)];
}

/// The outbox row of a token's first slot for a destination. The outbox is sorted by destination.
TF_HOST_DEVICE int export_row(const RouteArgs& args, int expert, int destination_row) {
  const int destination = args.destinations[args.shape.placement.owner(expert)];
  for (int before = 0; before < destination; ++before)
    destination_row += args.counts[args.shape.destination_bin(before)];
  return destination_row;
}

inline constexpr int kElsewhere = -1;
inline constexpr int kNoRoom = -2;

/// The row of the batch for a slot from `source`. `first` and `local` are the shape's.
TF_HOST_DEVICE int row_of(const Tables& tables, int first, int local, int source, Slot slot) {
  const int expert = slot.expert - first;
  if (expert < 0 || expert >= local) return kElsewhere;
  const int row = tables.first_rows[(source * local) + expert] + slot.ordinal;
  return row < tables.offsets[expert] + tables.counts[expert] ? row : kNoRoom;
}

/// What a slot adds to its token's total: this rank's `row`, or a reply. A negative row is nothing.
/// `source` is this rank, or one on another host for which it relays.
TF_HOST_DEVICE Term term_of(const ResolveArgs& args, int source, std::int64_t position, Slot slot,
                            int row) {
  const Shape& shape = args.shape;
  if (row != kElsewhere || slot.expert < 0) return {shape.rank, row, slot.weight};
  const int owner = shape.placement.owner(slot.expert);
  int reply = slot.reply;
  if (source != shape.rank) {
    const int destination = args.destinations[owner];
    if (destination >= args.neighbours || reply < 0) return {0, -1, 0.0F};
    reply += args.tables.relay_bases[args.tables.peers[source].relay_bases + destination];
  } else if (args.destination_rows != nullptr && args.destinations[owner] >= args.neighbours) {
    reply = args.destination_rows[position];
  }
  return {owner, reply, shape.invariant ? slot.weight : 1.0F};
}

/// Records what the batch holds for a row besides its values.
TF_HOST_DEVICE void describe_row(const ResolveArgs& args, int row, int k, Slot slot) {
  args.weights[row] = args.batch_weights[row] = slot.weight;
  if (args.batch_slots != nullptr) args.batch_slots[row] = k;
}

/// Copies an expert's offset and count into the batch. There is one offset more than experts.
TF_HOST_DEVICE void describe_expert(const ResolveArgs& args, int expert) {
  args.batch_offsets[expert] = args.tables.offsets[expert];
  if (expert < args.shape.local()) args.batch_counts[expert] = args.tables.counts[expert];
}

// The CPU's way through the slots, one at a time. `cuda/resolve.cuh` takes a lane for each.

inline void list_total(const ResolveArgs& args, Arrival arrival, Term* terms) {
  const Shape& shape = args.shape;
  const Slot* slots = args.tables.peers[arrival.source].slots;
  const int first = shape.first();
  const int local = shape.local();
  int found = 0;
  for (int k = 0; k < shape.top_k; ++k) {
    const std::int64_t position = (arrival.token * shape.top_k) + k;
    const int row = row_of(args.tables, first, local, arrival.source, slots[position]);
    const Term term = term_of(args, arrival.source, position, slots[position], row);
    if (term.row >= 0) terms[found++] = term;
  }
  if (found < shape.top_k) terms[found] = {0, -1, 0.0F};
}

/// Lists what this rank sends back for one of another's tokens.
inline void list_replies(const ResolveArgs& args, Arrival arrival) {
  const Shape& shape = args.shape;
  const Peer peer = args.tables.peers[arrival.source];
  const int first = shape.first();
  const int local = shape.local();
  Term* reply = nullptr;
  int found = 0;
  for (int k = 0; k < shape.top_k; ++k) {
    const Slot slot = peer.slots[(arrival.token * shape.top_k) + k];
    const int row = row_of(args.tables, first, local, arrival.source, slot);
    if (row == kElsewhere || (reply == nullptr && slot.reply < 0)) continue;
    if (shape.invariant) {
      args.replies[peer.first_reply + slot.reply] = {shape.rank, row, 1.0F};
      continue;
    }
    if (reply == nullptr) {
      reply = args.replies + (std::int64_t{peer.first_reply + slot.reply} * shape.top_k);
    }
    if (row >= 0) reply[found++] = {shape.rank, row, slot.weight};
  }
  if (reply != nullptr && found < shape.top_k) reply[found] = {0, -1, 0.0F};
}

/// Lists where one arriving token goes, and what becomes of its rows in combine.
inline void resolve_arrival(const ResolveArgs& args, std::int64_t number) {
  const Shape& shape = args.shape;
  const auto arrival = Arrival::numbered(number, shape.rank, shape.ranks());
  const Peer peer = args.tables.peers[arrival.source];
  const int first = shape.first();
  const int local = shape.local();
  const int slots = arrival.token < peer.tokens ? shape.top_k : 0;
  std::int32_t* targets = args.targets + (number * shape.top_k);
  int found = 0;
  for (int k = 0; k < slots; ++k) {
    const Slot slot = peer.slots[(arrival.token * shape.top_k) + k];
    const int row = row_of(args.tables, first, local, arrival.source, slot);
    if (row < 0) continue;
    describe_row(args, row, k, slot);
    targets[found++] = row;
  }
  if (found < shape.top_k) targets[found] = -1;
  if (slots == 0) return;
  if (arrival.source == shape.rank) {
    list_total(args, arrival, args.totals + (arrival.token * shape.top_k));
  } else if (peer.first_relay >= 0) {
    list_total(args, arrival, args.relays + ((peer.first_relay + arrival.token) * shape.top_k));
  } else {
    list_replies(args, arrival);
  }
}

}  // namespace tokenferry::ep
