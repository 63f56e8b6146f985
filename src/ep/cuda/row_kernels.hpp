#pragma once

#include "device/cuda/grid.hpp"
#include "ep/tables.hpp"

// The kernels that move rows. They are bound by memory, so each thread issues kInFlight loads
// before it uses one, and a block takes a segment of a row, which keeps the last wave of blocks
// short.
namespace tokenferry::ep {

using device::Position;

inline constexpr int kRowThreads = 128;
inline constexpr int kInFlight = 4;
inline constexpr int kSegmentUnits = kRowThreads * kInFlight;

/// How a row of `units` loads is cut among blocks.
struct Segments {
  int units;

  [[nodiscard]] TF_HOST_DEVICE int count() const {
    return (units + kSegmentUnits - 1) / kSegmentUnits;
  }
  // A grid has under 2^31 blocks, and 32-bit division is far cheaper.
  [[nodiscard]] TF_HOST_DEVICE std::int64_t row(Position at) const {
    return static_cast<int>(at.block) / count();
  }
  /// The thread's first unit; its others follow kRowThreads apart.
  [[nodiscard]] TF_HOST_DEVICE int first(Position at) const {
    return ((static_cast<int>(at.block) % count()) * kSegmentUnits) + at.thread;
  }
};

template <class Unit>
struct Spread {
  static constexpr int kThreads = kRowThreads;
  static constexpr int kPhases = 2;
  struct Shared {
    std::int32_t targets[kMaxTopK];
    const Unit* source;
  };

  SpreadArgs args;
  Segments segments;

  TF_HOST_DEVICE void operator()(int phase, Position at, Shared& shared) const {
    if (phase == 0) {  // Fetch the row's list. What follows its end is not valid, and is not used.
      const std::int64_t number = segments.row(at);
      if (at.thread < args.width) {
        shared.targets[at.thread] = args.targets[(number * args.width) + at.thread];
      }
      if (at.thread == 0 && shared.targets[0] >= 0) {
        shared.source = reinterpret_cast<const Unit*>(args.source(number));
      }
      return;
    }
    if (shared.targets[0] < 0) return;
    const int first = segments.first(at);
    Unit values[kInFlight] = {};
    TF_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int unit = first + (i * kThreads);
      if (unit < segments.units) values[i] = shared.source[unit];
    }
    for (int j = 0; j < args.width && shared.targets[j] >= 0; ++j) {
      auto* to = reinterpret_cast<Unit*>(args.out + (shared.targets[j] * args.out_stride));
      TF_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int unit = first + (i * kThreads);
        if (unit < segments.units) to[unit] = values[i];
      }
    }
  }
};

template <class Element, int kCount>
struct Sum {
  using Unit = device::Pack<Element, kCount>;
  static constexpr int kThreads = kRowThreads;
  static constexpr int kPhases = 3;
  struct Shared {
    Term terms[kMaxTopK];
    const Unit* rows[kMaxTopK];  // Null from the end of the list on.
  };

  SumArgs args;
  Segments segments;

  TF_HOST_DEVICE void operator()(int phase, Position at, Shared& shared) const {
    if (phase == 0) {  // Fetch the row's list.
      if (at.thread < args.width) {
        shared.terms[at.thread] = args.terms[(segments.row(at) * args.width) + at.thread];
      }
    } else if (phase == 1) {  // Find the rows, up to the end of the list.
      if (at.thread >= args.width) return;
      bool listed = true;
      for (int j = 0; j <= at.thread && listed; ++j) listed = shared.terms[j].row >= 0;
      const Term& term = shared.terms[at.thread];
      shared.rows[at.thread] =
          listed ? reinterpret_cast<const Unit*>(args.sources.row(term.rank, term.row)) : nullptr;
    } else {
      add(at, shared);
    }
  }

  TF_HOST_DEVICE void add(Position at, const Shared& shared) const {
    const int first = segments.first(at);
    float sums[kInFlight][kCount] = {};
    for (int j = 0; j < args.width && shared.rows[j] != nullptr; ++j) {
      const float weight = args.weighted ? shared.terms[j].weight : 1.0F;
      Unit values[kInFlight] = {};
      TF_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int unit = first + (i * kThreads);
        if (unit < segments.units) values[i] = device::load_whole(shared.rows[j] + unit);
      }
      TF_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        TF_UNROLL
        for (int e = 0; e < kCount; ++e) {
          sums[i][e] = add_product(sums[i][e], weight, widen(values[i].items[e]));
        }
      }
    }
    auto* to = reinterpret_cast<Unit*>(args.out + (segments.row(at) * args.out_stride));
    TF_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      Unit rounded{};
      TF_UNROLL
      for (int e = 0; e < kCount; ++e) rounded.items[e] = narrow<Element>(sums[i][e]);
      const int unit = first + (i * kThreads);
      if (unit < segments.units) device::store_whole(to + unit, rounded);
    }
  }
};

/// kBlocks blocks share each expert's padding.
template <class Unit>
struct Pad {
  static constexpr int kThreads = 256;
  static constexpr int kBlocks = 8;
  static constexpr int kPhases = 1;
  struct Shared {};

  PadArgs args;

  TF_HOST_DEVICE void operator()(int /*phase*/, Position at, Shared& /*shared*/) const {
    constexpr std::int64_t kStep = std::int64_t{kBlocks} * kThreads;
    const std::int64_t expert = at.block / kBlocks;
    const std::int64_t start = ((at.block % kBlocks) * kThreads) + at.thread;
    const std::int64_t first = args.offsets[expert] + args.counts[expert];
    const std::int64_t rows = args.offsets[expert + 1] - first;
    auto* to = reinterpret_cast<Unit*>(args.rows + (first * args.row_bytes));
    const std::int64_t units = rows * args.row_bytes / static_cast<std::int64_t>(sizeof(Unit));
    for (auto unit = start; unit < units; unit += kStep) to[unit] = Unit{};
    for (auto row = start; row < rows; row += kStep) args.weights[first + row] = 0.0F;
  }
};

}  // namespace tokenferry::ep
