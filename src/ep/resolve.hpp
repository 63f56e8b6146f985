#pragma once

#include "ep/kernel_arguments.hpp"

// The index arithmetic of a dispatch, one item at a time, for every device.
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

/// Lists a token's rows in an outbox that holds one leg after another.
TF_HOST_DEVICE void list_exports(const RouteArgs& args, std::int64_t token) {
  const Shape& shape = args.shape;
  std::int32_t* exports = args.exports + (token * shape.most_legs());
  int found = 0;
  for (auto position = token * shape.top_k; position < (token + 1) * shape.top_k; ++position) {
    int row = args.leg_rows[position];
    if (row < 0) continue;
    const int leg = args.legs[shape.placement.owner(args.slots[position].expert)];
    for (int before = 0; before < leg; ++before) row += args.counts[shape.leg_bin(before)];
    exports[found++] = row;
  }
  if (found < shape.most_legs()) exports[found] = -1;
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

/// Lists, in slot order, the terms of a token that this rank adds up: its own rows, and replies.
/// `source` is this rank, or one on another host for which it relays.
TF_HOST_DEVICE void list_total(const ResolveArgs& args, int source, std::int64_t token,
                               Term* terms) {
  const Shape& shape = args.shape;
  const Peer peer = args.tables.peers[source];
  const int first = shape.first();
  const int local = shape.local();
  int found = 0;
  for (auto position = token * shape.top_k; position < (token + 1) * shape.top_k; ++position) {
    const Slot slot = peer.slots[position];
    const int row = row_of(args.tables, first, local, source, slot);
    if (row >= 0) terms[found++] = {shape.rank, row, slot.weight};
    if (row != kElsewhere || slot.expert < 0) continue;
    const int owner = shape.placement.owner(slot.expert);
    int reply = slot.reply;
    if (source != shape.rank) {
      const int leg = args.legs[owner];
      if (leg >= args.neighbours || reply < 0) continue;
      reply += args.tables.relay_bases[peer.relay_bases + leg];
    } else if (args.leg_rows != nullptr && args.legs[owner] >= args.neighbours) {
      reply = args.leg_rows[position];
    }
    if (reply >= 0) terms[found++] = {owner, reply, shape.invariant ? slot.weight : 1.0F};
  }
  if (found < shape.top_k) terms[found] = {0, -1, 0.0F};
}

/// Lists what this rank sends back for one of another's tokens.
TF_HOST_DEVICE void list_replies(const ResolveArgs& args, Arrival arrival) {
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
TF_HOST_DEVICE void place_arrival(const ResolveArgs& args, std::int64_t number) {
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
    args.weights[row] = args.batch_weights[row] = slot.weight;
    if (args.batch_slots != nullptr) args.batch_slots[row] = k;
    targets[found++] = row;
  }
  if (found < shape.top_k) targets[found] = -1;
  if (slots == 0 || arrival.source == shape.rank) return;
  if (peer.first_relay < 0) {
    list_replies(args, arrival);
  } else {
    list_total(args, arrival.source, arrival.token,
               args.relays + ((peer.first_relay + arrival.token) * shape.top_k));
  }
}

/// The number of independent items in a resolve: arrivals, own tokens and offsets.
inline std::int64_t resolve_items(const ResolveArgs& args, int local_experts) {
  return args.arrivals + args.tokens + local_experts + 1;
}

TF_HOST_DEVICE void resolve_item(const ResolveArgs& args, std::int64_t item) {
  const std::int64_t token = item - args.arrivals;
  const std::int64_t expert = token - args.tokens;
  if (token < 0) {
    place_arrival(args, item);
  } else if (expert < 0) {
    list_total(args, args.shape.rank, token, args.totals + (token * args.shape.top_k));
  } else {
    args.batch_offsets[expert] = args.tables.offsets[expert];
    if (expert < args.shape.local()) args.batch_counts[expert] = args.tables.counts[expert];
  }
}

}  // namespace tokenferry::ep
