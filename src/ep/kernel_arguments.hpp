#pragma once

#include "core/floats.hpp"
#include "ep/tables.hpp"
#include "tokenferry/tensor.hpp"

namespace tokenferry::ep {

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

/// Numbers this rank's slots.
struct RouteArgs {
  Shape shape;
  std::int64_t tokens;
  Choices ids;
  Choices weights;
  int experts;  ///< As the caller numbers them.
  /// Under a placement, expert i's copies are `copies[first_copy[i]]` and those up to the next's.
  /// Where there are several, `slots` holds the result of routing without the placement.
  const std::int32_t* first_copy;
  const std::int32_t* copies;
  /// [ranks]: the leg to each owner, or -1. Null if all ranks read one row for each token.
  const std::int32_t* legs;
  std::int32_t* scratch;
  // Results.
  Slot* slots;             ///< [tokens, top_k]
  std::int32_t* counts;    ///< [bins]
  std::int32_t* leg_rows;  ///< [tokens, top_k]: the token's place on a slot's leg, at its first.
  /// [tokens, most_legs, or 1 without legs]: the token's rows in the outbox, ended by -1.
  std::int32_t* exports;
  Slot* posted_slots;           ///< A second copy, or null.
  std::int32_t* posted_counts;  ///< Likewise.
  BadId* first_bad;             ///< For the host; written only if there is one.
};

/// Turns every rank's slots into this rank's rows.
struct ResolveArgs {
  Shape shape;
  std::int64_t arrivals;  ///< Ranks times the most tokens from any.
  std::int64_t tokens;    ///< This rank's.
  Tables tables;
  const std::int32_t* legs;
  int neighbours;  ///< The legs that stay on this host come first.
  /// Not null if each other host adds up its replies to this rank.
  const std::int32_t* leg_rows;
  // Results.
  std::int32_t* targets;  ///< [arrivals, top_k]: rows of the batch, ended by -1.
  Term* replies;          ///< [replies to other ranks, reply_width]
  Term* relays;           ///< [sums for other hosts, top_k]
  Term* totals;           ///< [own tokens, top_k]
  float* weights;         ///< [rows]
  float* batch_weights;
  std::int32_t* batch_slots;  ///< [rows]: which of its token's slots each is; or null.
  std::int32_t* batch_offsets;
  std::int32_t* batch_counts;
};

/// Zeroes what lies between each expert's last row and the next expert's first.
struct PadArgs {
  int experts;
  const std::int32_t* offsets;
  const std::int32_t* counts;
  std::byte* rows;
  std::int64_t row_bytes;
  float* weights;  ///< One for each row, or null.
  /// Without `counts`, it zeroes the rows from `offsets[0]` up to this one instead.
  std::int64_t end = 0;

  [[nodiscard]] TF_HOST_DEVICE std::int64_t first(std::int64_t expert) const {
    return offsets[expert] + (counts != nullptr ? counts[expert] : 0);
  }
  [[nodiscard]] TF_HOST_DEVICE std::int64_t length(std::int64_t expert) const {
    return (counts != nullptr ? offsets[expert + 1] : end) - first(expert);
  }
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

/// The backward pass of a weighted sum: spreads each row times its target's weight, and takes its
/// dot product with the target's row of `others`.
struct WeighArgs {
  SpreadArgs rows;
  DType dtype;
  const float* weights;
  const std::byte* others;  ///< Null for no dot products.
  std::int64_t other_stride;
  float* dots;
};

/// Turns each of this rank's rows into FP8 values and then scales, in `own` and at its targets.
struct QuantiseArgs {
  SpreadArgs rows;
  DType dtype;
  bool power_of_two;
  std::int64_t scales_at;
  std::byte* own;  ///< With the stride of `rows.out`.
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
  /// If not null, the lists come in runs of `run`, and only the first `live[i]` of run i count.
  const std::int32_t* live;
  std::int32_t run;
  /// If not null and set, a GPU writes NaN: a graph that has lost a rank cannot raise an error.
  const std::int32_t* broken;

  [[nodiscard]] TF_HOST_DEVICE bool wanted(std::int64_t index) const {
    return live == nullptr || static_cast<int>(index) % run < live[static_cast<int>(index) / run];
  }
};

}  // namespace tokenferry::ep
