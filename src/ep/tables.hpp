#pragma once

#include <cstddef>
#include <cstdint>

#include "core/floats.hpp"
#include "core/host_device.hpp"
#include "plan/placement.hpp"
#include "tokenferry/tensor.hpp"

// The tables that steer an exchange, and the arguments of its kernels.
//
// A *slot* is one of a token's top-k choices. A *reply* is a row that combine brings back from a
// rank: one for each (token, rank), or one for each slot under `invariant`.
namespace tokenferry::ep {

inline constexpr int kMaxTopK = 32;

/// What is fixed for the life of a group.
struct Shape {
  plan::Placement placement;
  int rank;
  int top_k;
  bool invariant;
  DType dtype;
  std::int64_t row_bytes;

  /// Routing counts slots into bins: one an expert, one a rank for its replies, one for bad ids.
  [[nodiscard]] TF_HOST_DEVICE int reply_bin(int owner) const { return placement.experts + owner; }
  [[nodiscard]] TF_HOST_DEVICE int bad_bin() const { return reply_bin(placement.ranks); }
  [[nodiscard]] TF_HOST_DEVICE int bins() const { return bad_bin() + 1; }

  /// The most terms in one reply.
  [[nodiscard]] TF_HOST_DEVICE int reply_width() const { return invariant ? 1 : top_k; }

  // A dispatch's outbox holds its slots, then a row for each token. A combine's holds replies.
  [[nodiscard]] TF_HOST_DEVICE std::int64_t outbox_stride() const {
    return round_up(row_bytes, 64);
  }
  [[nodiscard]] TF_HOST_DEVICE std::int64_t outbox_rows_at(std::int64_t tokens) const;
};

struct alignas(16) Slot {
  std::int32_t expert;   ///< -1 for none.
  std::int32_t ordinal;  ///< Among the sender's slots for this expert.
  std::int32_t reply;  ///< Among the sender's replies from the owner; -1 if it shares an earlier's.
  float weight;
};

TF_HOST_DEVICE std::int64_t Shape::outbox_rows_at(std::int64_t tokens) const {
  return round_up(tokens * top_k * static_cast<std::int64_t>(sizeof(Slot)), 256);
}

/// One row of a sum. A list of terms ends at its full width or at a negative row.
struct Term {
  std::int32_t rank;
  std::int32_t row;
  float weight;
};

/// Another rank's outbox, as this one reads it.
struct Peer {
  const std::byte* rows;
  const Slot* slots;
  std::int32_t tokens;
  std::int32_t first_reply;  ///< Where the replies to that rank start in this rank's outbox.
};

/// Rows by (rank, index): this rank's from the caller's tensor, the others' from their outboxes.
struct Sources {
  int rank;
  const std::byte* own;
  std::int64_t own_stride;
  const Peer* peers;
  std::int64_t peer_stride;

  [[nodiscard]] TF_HOST_DEVICE const std::byte* row(int from, std::int64_t index) const {
    return from == rank ? own + (index * own_stride) : peers[from].rows + (index * peer_stride);
  }
};

/// Arrivals are numbered token by token, and within a token from this rank round the group. So the
/// ranks do not all read one peer at once, and local rows fill the waits for remote ones.
struct Arrival {
  int source;
  std::int64_t token;

  TF_HOST_DEVICE static Arrival numbered(std::int64_t number, int rank, int ranks) {
    return {static_cast<int>((number + rank) % ranks), number / ranks};
  }
};

/// A caller's [tokens, top_k] tensor.
struct Choices {
  const void* data;
  DType dtype;
  std::int64_t token_stride;
  std::int64_t slot_stride;

  [[nodiscard]] TF_HOST_DEVICE std::int64_t id(std::int64_t token, int slot) const {
    return dtype.bits == 32 ? at<std::int32_t>(token, slot) : at<std::int64_t>(token, slot);
  }

  [[nodiscard]] TF_HOST_DEVICE float weight(std::int64_t token, int slot) const {
    if (dtype.bits == 32) return at<float>(token, slot);
    if (dtype.bits == 64) return static_cast<float>(at<double>(token, slot));
    constexpr int kBrainCode = 4;
    return dtype.code == kBrainCode ? widen(at<BFloat16>(token, slot))
                                    : widen(at<Float16>(token, slot));
  }

  template <class Item>
  [[nodiscard]] TF_HOST_DEVICE Item at(std::int64_t token, int slot) const {
    return static_cast<const Item*>(data)[(token * token_stride) + (slot * slot_stride)];
  }
};

struct BadId {
  std::int64_t position;  ///< token * top_k + slot
  std::int64_t id;
};

/// Numbers this rank's slots.
struct RouteArgs {
  Shape shape;
  std::int64_t tokens;
  Choices ids;
  Choices weights;
  std::int32_t* scratch;
  // Results.
  Slot* slots;             ///< [tokens, top_k]
  std::int32_t* exported;  ///< [tokens]: the token's index if another rank needs it, else -1.
  std::int32_t* counts;    ///< [bins], for the host.
  BadId* first_bad;        ///< For the host; written only if there is one.
};

/// Turns every rank's slots into this rank's rows.
struct ResolveArgs {
  Shape shape;
  std::int64_t arrivals;  ///< Ranks times the most tokens of any.
  std::int64_t tokens;    ///< This rank's.
  const Peer* peers;
  const std::int32_t* first_rows;  ///< [ranks, local experts]
  const std::int32_t* offsets;     ///< [local experts + 1]
  const std::int32_t* counts;      ///< [local experts]
  // Results.
  std::int32_t* targets;  ///< [arrivals, top_k]: rows of the batch, ended by -1.
  Term* replies;          ///< [replies to other ranks, reply_width]
  Term* totals;           ///< [own tokens, top_k]
  float* batch_weights;
  std::int32_t* batch_offsets;
  std::int32_t* batch_counts;
};

/// Zeroes the rows and weights between each expert's last row and the next expert's first.
struct PadArgs {
  int experts;
  const std::int32_t* offsets;
  const std::int32_t* counts;
  std::byte* rows;
  std::int64_t row_bytes;
  float* weights;
};

/// Reads each arriving row once and writes it to each of its targets.
struct SpreadArgs {
  Sources sources;
  int ranks;  ///< Over which `arrivals` are numbered; 1 for this rank's rows alone.
  std::int64_t arrivals;
  const std::int32_t* targets;
  int width;
  std::byte* out;
  std::int64_t out_stride;
  std::int64_t out_rows;
  std::int64_t row_bytes;

  [[nodiscard]] TF_HOST_DEVICE const std::byte* source(std::int64_t number) const {
    if (ranks == 1) return sources.row(sources.rank, number);
    const auto arrival = Arrival::numbered(number, sources.rank, ranks);
    return sources.row(arrival.source, arrival.token);
  }
};

/// Writes one row for each list of terms.
struct SumArgs {
  Sources sources;
  const Term* terms;
  int width;
  bool weighted;
  DType dtype;
  std::byte* out;
  std::int64_t out_stride;
  std::int64_t out_rows;
  std::int64_t row_bytes;
};

}  // namespace tokenferry::ep
