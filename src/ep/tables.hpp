#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.hpp"
#include "plan/placement.hpp"

// The tables that tell an exchange's kernels where rows go.
//
// A *slot* is one of a token's top-k choices. A *reply* is a row that combine brings back from a
// rank: one for each (token, rank), or one for each slot under `invariant`. A *destination* is a
// rank that this one sends rows to; `plan::Hosts::send_order` numbers them. Under a placement, an
// *expert* here means one copy of one of the caller's experts.
namespace tokenferry::ep {

inline constexpr int kMaxTopK = 32;

struct Shape {
  plan::Placement placement;
  int rank;
  int top_k;
  bool invariant;

  [[nodiscard]] TF_HOST_DEVICE int ranks() const { return placement.ranks; }
  [[nodiscard]] TF_HOST_DEVICE int first() const { return placement.first(rank); }
  [[nodiscard]] TF_HOST_DEVICE int local() const { return placement.count(rank); }

  /// Routing counts into bins: an expert's slots, a rank's replies, a destination's tokens, the bad
  /// ids and all tokens.
  [[nodiscard]] TF_HOST_DEVICE int reply_bin(int owner) const { return placement.experts + owner; }
  [[nodiscard]] TF_HOST_DEVICE int destination_bin(int destination) const {
    return reply_bin(ranks()) + destination;
  }
  [[nodiscard]] TF_HOST_DEVICE int bad_bin() const { return destination_bin(ranks() - 1); }
  [[nodiscard]] TF_HOST_DEVICE int tokens_bin() const { return bad_bin() + 1; }
  [[nodiscard]] TF_HOST_DEVICE int bins() const { return tokens_bin() + 1; }

  /// The most terms in one reply.
  [[nodiscard]] TF_HOST_DEVICE int reply_width() const { return invariant ? 1 : top_k; }
  /// The most destinations that one token takes.
  [[nodiscard]] TF_HOST_DEVICE int most_destinations() const {
    return top_k < ranks() - 1 ? top_k : ranks() - 1;
  }
};

struct alignas(16) Slot {
  std::int32_t expert;   ///< -1 for none.
  std::int32_t ordinal;  ///< Among the sender's slots for this expert.
  std::int32_t reply;  ///< Among the sender's replies from the owner; -1 if it shares an earlier's.
  float weight;
};

/// One row of a sum. A list of terms ends at its full width or at a negative row.
struct Term {
  std::int32_t rank;
  std::int32_t row;
  float weight;
};

/// What another rank has sent, as this one reads it.
struct Peer {
  const std::byte* rows;
  const Slot* slots;
  std::int32_t tokens;
  std::int32_t first_reply;  ///< Where the replies to that rank start in this rank's outbox.
  /// If not -1, this rank adds up its host's replies to that rank, from this sum on.
  std::int32_t first_relay;
  std::int32_t relay_bases;  ///< Where that rank's part of `Tables::relay_bases` starts.
};

/// Where a dispatch puts what arrives, in one block so that one upload moves it.
struct Tables {
  Peer* peers;               ///< [ranks]
  std::int32_t* first_rows;  ///< [ranks, local experts]
  std::int32_t* offsets;     ///< [local experts + 1]
  std::int32_t* counts;      ///< [local experts]
  std::int32_t* replies;  ///< [ranks]: how many go back to each destination, where no host knows.
  /// [ranks whose replies this one relays, neighbours]: where those start in what it reads there.
  std::int32_t* relay_bases;

  Tables() = default;
  Tables(const Shape& shape, std::byte* block)
      : peers(reinterpret_cast<Peer*>(block)),
        first_rows(reinterpret_cast<std::int32_t*>(peers + shape.ranks())),
        offsets(first_rows + (std::int64_t{shape.ranks()} * shape.local())),
        counts(offsets + shape.local() + 1),
        replies(counts + shape.local()),
        relay_bases(replies + shape.ranks()) {}

  static std::int64_t bytes(const Shape& shape, std::int64_t relay_bases) {
    const std::int64_t ranks = shape.ranks();
    const std::int64_t numbers = ((ranks + 2) * shape.local()) + 1 + ranks + relay_bases;
    return (ranks * std::int64_t{sizeof(Peer)}) + (numbers * std::int64_t{sizeof(std::int32_t)});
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

struct BadId {
  std::int64_t position;  ///< token * top_k + slot
  std::int64_t id;
};

}  // namespace tokenferry::ep
