#pragma once

#include "core/floats.hpp"
#include "ep/signals.hpp"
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
  /// The weights come later. An id that a token repeats then counts once, and in place of a weight
  /// a slot holds a bit for each of the token's slots that have its id.
  bool merges_repeats;
  int experts;  ///< As the caller numbers them.
  /// Under a placement, expert i's copies are `copies[first_copy[i]]` and those up to the next's.
  /// Where there are several, `slots` holds the result of routing without the placement.
  const std::int32_t* first_copy;
  const std::int32_t* copies;
  /// [ranks]: each owner's destination, or -1. Null if the outbox has one row a token, for all.
  const std::int32_t* destinations;
  std::int32_t* scratch;
  // Results.
  Slot* slots;           ///< [tokens, top_k]
  std::int32_t* counts;  ///< [bins]
  /// [tokens, top_k]: the token's row among those for a destination, at its first slot for it.
  std::int32_t* destination_rows;
  /// [tokens, `Routing::export_width`]: the token's rows in the outbox, ended by -1.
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
  const std::int32_t* destinations;
  int neighbours;  ///< The destinations that stay on this host come first.
  /// Not null if each other host adds up its replies to this rank.
  const std::int32_t* destination_rows;
  // Results.
  std::int32_t* targets;  ///< [arrivals, top_k]: rows of the batch, ended by -1.
  Term* replies;          ///< [replies to other ranks, reply_width]
  Term* relays;           ///< [sums for other hosts, top_k]
  Term* totals;           ///< [own tokens, top_k]
  float* weights;         ///< [rows]
  float* batch_weights = nullptr;
  std::int32_t* batch_slots = nullptr;  ///< [rows]: which of its token's slots each is; or null.
  std::int32_t* batch_offsets = nullptr;
  std::int32_t* batch_counts = nullptr;
};

/// One matrix of a call, as a kernel reads and writes it.
struct PlaneArgs {
  DType dtype;
  std::int64_t bytes;     ///< Of a row.
  std::int64_t at;        ///< Where it starts within a row that is sent.
  const std::byte* data;  ///< This rank's rows.
  std::int64_t stride;
  std::byte* out;
  std::int64_t out_stride;

  /// Has a bit set wherever an address or a size does. What ranks send is always aligned; the
  /// caller's tensors may not be.
  [[nodiscard]] TF_HOST_DEVICE std::uint64_t low_bits() const {
    return reinterpret_cast<std::uint64_t>(data) | reinterpret_cast<std::uint64_t>(out) |
           static_cast<std::uint64_t>(bytes | stride | out_stride);
  }
};

/// The matrices that one kernel moves, such as FP8 rows and their scales.
struct Planes {
  static constexpr int kMost = 2;

  int count;
  PlaneArgs items[kMost];
  int rank;
  const Peer* peers;
  std::int64_t sent_stride;

  /// This rank's rows come from the caller's tensor, and the others' from what they sent.
  [[nodiscard]] TF_HOST_DEVICE const std::byte* row(const PlaneArgs& plane, int from,
                                                    std::int64_t index) const {
    return from == rank ? plane.data + (index * plane.stride)
                        : peers[from].rows + (index * sent_stride) + plane.at;
  }
};

/// Writes each of this rank's tokens for the ranks that need it.
struct SendArgs {
  Planes planes;
  std::int64_t tokens;
  std::byte* outbox;  ///< Null in a group of one rank.
  std::int64_t outbox_rows;
  const std::int32_t* exports;  ///< [tokens, width], as in `RouteArgs`.
  int width;
  std::byte* own;  ///< If not null, it gets a copy of every row as it is sent.
  /// The one plane becomes FP8 values and, from `scales_at` on, their scales. This needs `own`.
  bool quantises;
  bool int8;  ///< In place of FP8.
  bool power_of_two;
  std::int64_t scales_at;
  /// Of a static dispatch: routes the tokens too, and sends the counts and slots.
  bool routes;
  RouteArgs route;
  const Term* totals;  ///< Of a static scatter: they name each token's ranks.
  Signals signals;
};

/// DeepEP's low-latency layout, in which each expert has a fixed run of rows.
struct PaddedArgs {
  int expert_rows;  ///< 0 for the usual layout.
  /// The second plane is written as [experts, columns, expert_rows], a word holding a scale, or the
  /// exponents of four.
  bool packs_scales;
  Choices running_counts;  ///< [1, experts], to which the counts are added; or null.
};

/// Reads each arriving row once and writes it to each of its rows in the batch.
struct ReceiveArgs {
  Planes planes;
  /// Always has the shape, the tables, the arrivals, the targets and the weights.
  ResolveArgs lists;
  bool resolves;  ///< Whether the lists are yet to be made.
  std::int64_t rows;
  /// The backward pass of a weighted sum: the first plane's rows are multiplied by their weights.
  bool weighted;
  const std::byte* others;  ///< If not null, `row_values` gets each row's dot product with these.
  std::int64_t other_stride;
  float* row_values;  ///< One for each row, zeroed with the padding; or null.
  bool zeroes_padding;
  bool zeroes_tail;
  PaddedArgs padded;
  Signals signals;

  [[nodiscard]] TF_HOST_DEVICE const std::byte* source(const PlaneArgs& plane,
                                                       std::int64_t number) const {
    const auto arrival = Arrival::numbered(number, planes.rank, lists.shape.ranks());
    return planes.row(plane, arrival.source, arrival.token);
  }

  [[nodiscard]] TF_HOST_DEVICE bool transposes(int plane) const {
    return plane == 1 && padded.expert_rows > 0;
  }
  [[nodiscard]] TF_HOST_DEVICE int scale_words() const {
    return static_cast<int>(planes.items[1].bytes / (padded.packs_scales ? 16 : 4));
  }
  TF_HOST_DEVICE void write_scale_word(const std::byte* scales, int row, int column) const {
    const auto* bits = reinterpret_cast<const std::uint32_t*>(scales);
    std::uint32_t word = padded.packs_scales ? 0 : bits[column];
    for (int i = 0; padded.packs_scales && i < 4; ++i) {
      word |= (bits[(4 * column) + i] >> 23U) << (8 * i);
    }
    const std::int64_t line = (std::int64_t{row / padded.expert_rows} * scale_words()) + column;
    reinterpret_cast<std::uint32_t*>(
        planes.items[1].out)[(line * padded.expert_rows) + (row % padded.expert_rows)] = word;
  }
  TF_HOST_DEVICE void add_running_count(int expert) const {
    const Choices& counts = padded.running_counts;
    if (counts.data == nullptr) return;
    void* data = const_cast<void*>(counts.data);
    if (counts.dtype.bits == 32) {
      static_cast<std::int32_t*>(data)[expert * counts.slot_stride] += lists.tables.counts[expert];
    } else {
      static_cast<std::int64_t*>(data)[expert * counts.slot_stride] += lists.tables.counts[expert];
    }
  }
};

/// Puts weights that come only with the combine into a copy of the lists of totals.
struct LateWeights {
  std::int64_t tokens;
  int top_k;
  Choices ids;
  Choices weights;
  const Term* totals;  ///< Routed with `merges_repeats`.
  Term* out;

  TF_HOST_DEVICE void apply(std::int64_t position) const {
    const std::int64_t token = position / top_k;
    Term term = totals[position];
    const auto slots = same_bits<std::uint32_t>(term.weight);
    term.weight = 0.0F;
    for (int k = 0; k < top_k; ++k) {
      if ((slots >> k & 1U) != 0 && ids.id(token, k) >= 0) term.weight += weights.weight(token, k);
    }
    out[position] = term;
  }
};

/// Writes one row of each plane for each list of terms.
struct SumArgs {
  Planes planes;
  const Term* terms;
  int width;
  bool weighted;  ///< Of the first plane.
  std::int64_t lists;
  /// Not null for a static call's replies. Each destination then has a run of `run` lists, of which
  /// the first `live[destination]` count, and its sums go into the peer's window.
  const std::int32_t* live;
  std::int32_t run;
  LateWeights late;  ///< Without tokens it does nothing.
  /// With `live` the kernel sends. Otherwise it receives, and writes NaN if the call has failed: a
  /// graph cannot raise an error.
  Signals signals;

  [[nodiscard]] TF_HOST_DEVICE bool wanted(std::int64_t list) const {
    return live == nullptr || static_cast<int>(list) % run < live[static_cast<int>(list) / run];
  }
  [[nodiscard]] TF_HOST_DEVICE std::byte* out(const PlaneArgs& plane, std::int64_t list) const {
    if (live == nullptr) return plane.out + (list * plane.out_stride);
    const Link& link = signals.links[signals.peer(static_cast<int>(list) / run)];
    return link.replies + (static_cast<int>(list) % run * plane.out_stride) + plane.at;
  }
};

}  // namespace tokenferry::ep
