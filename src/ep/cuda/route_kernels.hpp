#pragma once

#include "device/cuda/grid.hpp"
#include "ep/resolve.hpp"

// Routing is a stable counting sort of the slots, in three kernels: number them within tiles, add
// up the tiles' counts, and add each tile's start. It uses no atomics, so the order never varies.
namespace tokenferry::ep {

using device::Position;

/// A tile is the whole tokens whose slots fit a block, a thread each.
struct Tiling {
  static constexpr int kThreads = 256;
  static constexpr int kNumbers = 3;  // Of a slot: within its expert, its replies and its leg.

  std::int64_t tokens;
  int top_k;
  int bins;

  [[nodiscard]] TF_HOST_DEVICE int tile_tokens() const { return kThreads / top_k; }
  [[nodiscard]] TF_HOST_DEVICE std::int64_t tiles() const {
    return divide_up(tokens, tile_tokens());
  }

  /// The thread's token, or -1 if it has none.
  [[nodiscard]] TF_HOST_DEVICE std::int64_t token(Position at) const {
    const std::int64_t mine = (at.block * tile_tokens()) + (at.thread / top_k);
    return at.thread / top_k < tile_tokens() && mine < tokens ? mine : -1;
  }

  // The scratch: each tile's count for each bin, each tile's start, and each slot's numbers.
  [[nodiscard]] TF_HOST_DEVICE std::int64_t starts_at() const { return tiles() * bins; }
  [[nodiscard]] TF_HOST_DEVICE std::int64_t numbers_at() const { return 2 * starts_at(); }
  [[nodiscard]] TF_HOST_DEVICE std::int64_t scratch() const {
    return numbers_at() + (kNumbers * tokens * top_k);
  }
};

struct NumberInTiles {
  static constexpr int kThreads = Tiling::kThreads;
  static constexpr int kPhases = 3;
  struct Shared {
    int bins[kThreads];
    int owners[kThreads];
    int reply_bins[kThreads];
    int leg_bins[kThreads];
  };

  RouteArgs args;
  Tiling tiling;

  TF_HOST_DEVICE void operator()(int phase, Position at, Shared& shared) const {
    const Shape& shape = args.shape;
    const std::int64_t token = tiling.token(at);
    const int k = at.thread % shape.top_k;
    const std::int64_t position = (token * shape.top_k) + k;
    std::int32_t* counts = args.scratch + (at.block * tiling.bins);
    if (phase == 0) {  // Read the ids.
      for (int bin = at.thread; bin < tiling.bins; bin += kThreads) counts[bin] = 0;
      const int bin = token < 0 ? -1 : bin_of(args, position, args.ids.id(token, k));
      shared.bins[at.thread] = bin;
      shared.owners[at.thread] =
          bin < 0 || bin == shape.bad_bin() ? -1 : shape.placement.owner(bin);
    } else if (phase == 1) {
      find_leaders(at.thread, token, shared);
    } else if (token >= 0) {  // Count.
      std::int32_t* numbers = args.scratch + tiling.numbers_at() + (Tiling::kNumbers * position);
      numbers[0] = number(shared.bins, at.thread, counts);
      numbers[1] = number(shared.reply_bins, at.thread, counts);
      numbers[2] = number(shared.leg_bins, at.thread, counts);
    }
  }

  /// Finds the slots that are their token's first for a rank or a leg, and the tokens that leave.
  TF_HOST_DEVICE void find_leaders(int thread, std::int64_t token, Shared& shared) const {
    const Shape& shape = args.shape;
    const int k = thread % shape.top_k;
    const int owner = shared.owners[thread];
    bool leads = owner >= 0;
    bool leaves = leads && owner != shape.rank;
    int leg = leads && args.legs != nullptr ? args.legs[owner] : -1;
    for (int before = thread - k; before < thread; ++before) {
      const int other = shared.owners[before];
      leads = leads && (shape.invariant || other != owner);
      leaves = leaves || (other >= 0 && other != shape.rank);
      if (leg >= 0 && other >= 0 && args.legs[other] == leg) leg = -1;
    }
    shared.reply_bins[thread] = leads ? shape.reply_bin(owner) : -1;
    shared.leg_bins[thread] = leg >= 0 ? shape.leg_bin(leg) : -1;
    if (token >= 0 && k == shape.top_k - 1 && args.legs == nullptr && args.exports != nullptr) {
      args.exports[token] = leaves ? static_cast<std::int32_t>(token) : -1;
    }
  }

  /// How many earlier threads share this one's bin, or -1 if it has none. The first of a bin writes
  /// its count. A warp reads one address at a time, which shared memory broadcasts.
  TF_HOST_DEVICE static int number(const int* bins, int thread, std::int32_t* counts) {
    const int bin = bins[thread];
    if (bin < 0) return -1;
    int before = 0;
    int all = 0;
    TF_UNROLL
    for (int other = 0; other < kThreads; ++other) {
      const int same = bins[other] == bin ? 1 : 0;
      all += same;
      before += other < thread ? same : 0;
    }
    if (before == 0) counts[bin] = all;
    return before;
  }
};

/// A block takes kBins bins, and splits the tiles among kRuns threads for each.
struct AddUpTiles {
  static constexpr int kBins = 16;
  static constexpr int kRuns = 32;
  static constexpr int kThreads = kBins * kRuns;
  static constexpr int kPhases = 2;
  struct Shared {
    int sums[kRuns][kBins];
  };

  RouteArgs args;
  Tiling tiling;

  TF_HOST_DEVICE void operator()(int phase, Position at, Shared& shared) const {
    const int column = at.thread % kBins;
    const int run = at.thread / kBins;
    const std::int64_t bin = (at.block * kBins) + column;
    if (bin >= tiling.bins) return;
    const std::int64_t length = divide_up(tiling.tiles(), kRuns);
    const std::int64_t begin = run * length;
    const std::int64_t end = begin + length < tiling.tiles() ? begin + length : tiling.tiles();
    const std::int32_t* counts = args.scratch + bin;
    int sum = 0;
    if (phase == 0) {  // Add up each run.
      for (auto tile = begin; tile < end; ++tile) sum += counts[tile * tiling.bins];
      shared.sums[run][column] = sum;
      return;
    }
    // Write each tile's start, from the runs before it.
    for (int before = 0; before < run; ++before) sum += shared.sums[before][column];
    for (auto tile = begin; tile < end; ++tile) {
      args.scratch[tiling.starts_at() + (tile * tiling.bins) + bin] = sum;
      sum += counts[tile * tiling.bins];
    }
    if (run != kRuns - 1) return;
    args.counts[bin] = bin == args.shape.tokens_bin() ? static_cast<int>(args.tokens) : sum;
    if (args.posted_counts != nullptr) args.posted_counts[bin] = args.counts[bin];
  }
};

struct WriteSlots {
  static constexpr int kThreads = Tiling::kThreads;
  static constexpr int kPhases = 1;
  struct Shared {};

  RouteArgs args;
  Tiling tiling;

  TF_HOST_DEVICE void operator()(int /*phase*/, Position at, Shared& /*shared*/) const {
    const Shape& shape = args.shape;
    const std::int64_t token = tiling.token(at);
    if (token < 0) return;
    const int k = at.thread % shape.top_k;
    const std::int64_t position = (token * shape.top_k) + k;
    const std::int32_t* starts = args.scratch + tiling.starts_at() + (at.block * tiling.bins);
    const std::int32_t* numbers =
        args.scratch + tiling.numbers_at() + (Tiling::kNumbers * position);
    const std::int64_t id = args.ids.id(token, k);
    const int bin = bin_of(args, position, id);
    Slot slot{-1, -1, -1, 0.0F};
    int leg_row = -1;
    if (bin == shape.bad_bin()) {
      if (starts[bin] + numbers[0] == 0) *args.first_bad = {position, id};
    } else if (bin >= 0) {
      slot = {bin, starts[bin] + numbers[0], -1, args.weights.weight(token, k)};
      const int owner = shape.placement.owner(bin);
      if (numbers[1] >= 0) slot.reply = starts[shape.reply_bin(owner)] + numbers[1];
      if (numbers[2] >= 0) leg_row = starts[shape.leg_bin(args.legs[owner])] + numbers[2];
    }
    args.slots[position] = slot;
    if (args.posted_slots != nullptr) args.posted_slots[position] = slot;
    if (args.legs != nullptr) args.leg_rows[position] = leg_row;
  }
};

struct ListExports {
  static constexpr int kThreads = 64;
  static constexpr int kPhases = 1;
  struct Shared {};

  RouteArgs args;

  TF_HOST_DEVICE void operator()(int /*phase*/, Position at, Shared& /*shared*/) const {
    const std::int64_t token = (at.block * kThreads) + at.thread;
    if (token < args.tokens) list_exports(args, token);
  }
};

/// The words travel as the kernel's argument. So no host buffer has to outlive the call, and no
/// copy engine first finishes a piece of something else.
struct Upload {
  static constexpr int kThreads = 768;
  static constexpr int kPhases = 1;
  struct Shared {};

  std::uint32_t* to;
  int count;
  std::uint32_t words[kThreads];

  TF_HOST_DEVICE void operator()(int /*phase*/, Position at, Shared& /*shared*/) const {
    if (at.thread < count) to[at.thread] = words[at.thread];
  }
};

struct Resolve {
  static constexpr int kThreads = 64;  // Small blocks spread a small batch over many SMs.
  static constexpr int kPhases = 1;
  struct Shared {};

  ResolveArgs args;
  std::int64_t items;

  TF_HOST_DEVICE void operator()(int /*phase*/, Position at, Shared& /*shared*/) const {
    const std::int64_t item = (at.block * kThreads) + at.thread;
    if (item < items) resolve_item(args, item);
  }
};

}  // namespace tokenferry::ep
