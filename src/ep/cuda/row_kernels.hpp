#pragma once

#include "device/cuda/grid.hpp"
#include "ep/kernel_arguments.hpp"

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

/// One arrival's list, as a block shares it. What follows its end is not valid, and is not used.
template <class Unit>
struct SharedTargets {
  std::int32_t rows[kMaxTopK];
  const Unit* source;

  TF_HOST_DEVICE void fetch(const SpreadArgs& args, std::int64_t number, int thread) {
    if (thread < args.width) rows[thread] = args.targets[(number * args.width) + thread];
    if (thread == 0 && args.width > 0 && args.targets[number * args.width] >= 0) {
      source = reinterpret_cast<const Unit*>(args.source(number));
    }
  }

  [[nodiscard]] TF_HOST_DEVICE bool has(const SpreadArgs& args, int j) const {
    return j < args.width && rows[j] >= 0;
  }
  [[nodiscard]] TF_HOST_DEVICE std::byte* to(const SpreadArgs& args, int j) const {
    return args.out + (rows[j] * args.out_stride);
  }
};

/// Loads a thread's units of a row, from `first` on. Those past its end are zero.
template <class Unit>
TF_HOST_DEVICE void load_units(Unit (&values)[kInFlight], const Unit* row, int first, int units) {
  TF_UNROLL
  for (int i = 0; i < kInFlight; ++i) {
    const int unit = first + (i * kRowThreads);
    values[i] = unit < units ? device::load_whole(row + unit) : Unit{};
  }
}

template <class Unit>
TF_HOST_DEVICE void store_units(std::byte* row, const Unit (&values)[kInFlight], int first,
                                int units) {
  TF_UNROLL
  for (int i = 0; i < kInFlight; ++i) {
    const int unit = first + (i * kRowThreads);
    if (unit < units) device::store_whole(reinterpret_cast<Unit*>(row) + unit, values[i]);
  }
}

template <class Unit>
struct Spread {
  static constexpr int kThreads = kRowThreads;
  static constexpr int kPhases = 2;
  using Shared = SharedTargets<Unit>;

  SpreadArgs args;
  Segments segments;

  TF_HOST_DEVICE void operator()(int phase, Position at, Shared& shared) const {
    if (phase == 0) {
      shared.fetch(args, segments.row(at), at.thread);
    } else if (shared.has(args, 0)) {
      Unit values[kInFlight];
      load_units(values, shared.source, segments.first(at), segments.units);
      for (int j = 0; shared.has(args, j); ++j) {
        store_units(shared.to(args, j), values, segments.first(at), segments.units);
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
    if (!args.wanted(segments.row(at))) return;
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
      Unit values[kInFlight];
      load_units(values, shared.rows[j], first, segments.units);
      TF_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        TF_UNROLL
        for (int e = 0; e < kCount; ++e) {
          sums[i][e] = add_product(sums[i][e], weight, widen(values[i].items[e]));
        }
      }
    }
    const bool broken = args.broken != nullptr && *args.broken != 0;
    Unit rounded[kInFlight];
    TF_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      TF_UNROLL
      for (int e = 0; e < kCount; ++e) {
        rounded[i].items[e] = narrow<Element>(broken ? same_bits<float>(0x7fc00000U) : sums[i][e]);
      }
    }
    store_units(args.out + (segments.row(at) * args.out_stride), rounded, first, segments.units);
  }
};

/// A block takes a whole arrival, so that each dot product is added up in one fixed order.
template <class Element, int kCount>
struct Weigh {
  using Unit = device::Pack<Element, kCount>;
  static constexpr int kThreads = kRowThreads;
  static constexpr int kPhases = 3;
  struct Shared {
    SharedTargets<Unit> targets;
    float dots[kMaxTopK][kThreads + 1];  // The extra column keeps the last phase off one bank.
  };

  WeighArgs args;
  int units;

  TF_HOST_DEVICE void operator()(int phase, Position at, Shared& shared) const {
    const auto& targets = shared.targets;
    if (phase == 0) {
      shared.targets.fetch(args.rows, at.block, at.thread);
      for (int j = 0; j < args.rows.width; ++j) shared.dots[j][at.thread] = 0.0F;
    } else if (phase == 1) {
      for (int first = at.thread; targets.has(args.rows, 0) && first < units;
           first += kSegmentUnits) {
        Unit values[kInFlight];
        load_units(values, targets.source, first, units);
        for (int j = 0; targets.has(args.rows, j); ++j) {
          shared.dots[j][at.thread] +=
              write(values, first, targets.rows[j], targets.to(args.rows, j));
        }
      }
    } else if (args.others != nullptr) {  // A thread adds up each target's dot product.
      for (int j = 0; j <= at.thread; ++j) {
        if (!targets.has(args.rows, j)) return;
      }
      float dot = 0.0F;
      for (int thread = 0; thread < kThreads; ++thread) dot += shared.dots[at.thread][thread];
      args.dots[targets.rows[at.thread]] = dot;
    }
  }

  /// Returns this part of the dot product.
  TF_HOST_DEVICE float write(const Unit (&values)[kInFlight], int first, int row,
                             std::byte* to) const {
    Unit others[kInFlight] = {};
    if (args.others != nullptr) {
      load_units(others, reinterpret_cast<const Unit*>(args.others + (row * args.other_stride)),
                 first, units);
    }
    const float weight = args.weights[row];
    Unit weighted[kInFlight];
    float dot = 0.0F;
    TF_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      TF_UNROLL
      for (int e = 0; e < kCount; ++e) {
        const float value = widen(values[i].items[e]);
        weighted[i].items[e] = narrow<Element>(weight * value);
        dot += value * widen(others[i].items[e]);
      }
    }
    store_units(to, weighted, first, units);
    return dot;
  }
};

/// A thread takes kValues values, in loads of kCount, and a block some runs of one row.
template <class Element, int kCount>
struct Quantise {
  using Unit = device::Pack<Element, kCount>;
  static constexpr int kThreads = kRowThreads;
  static constexpr int kValues = 16;
  static constexpr int kRunThreads = kScaledRun / kValues;
  static constexpr int kPhases = 2;
  struct Shared {
    SharedTargets<Unit> targets;
    std::uint32_t largest[kThreads];
  };

  QuantiseArgs args;
  int columns;

  [[nodiscard]] TF_HOST_DEVICE int blocks_a_row() const {
    return static_cast<int>(divide_up(columns, std::int64_t{kThreads} * kValues));
  }

  TF_HOST_DEVICE void operator()(int phase, Position at, Shared& shared) const {
    const int token = static_cast<int>(at.block) / blocks_a_row();
    const int first =
        (((static_cast<int>(at.block) % blocks_a_row()) * kThreads) + at.thread) * kValues;
    // Both phases read the values; the second finds them in the cache.
    const auto* row = reinterpret_cast<const Unit*>(args.rows.source(token));
    float values[kValues];
    TF_UNROLL
    for (int i = 0; i < kValues; i += kCount) {
      const Unit unit =
          first + i < columns ? device::load_whole(row + ((first + i) / kCount)) : Unit{};
      TF_UNROLL
      for (int e = 0; e < kCount; ++e) values[i + e] = widen(unit.items[e]);
    }
    std::uint32_t largest = 0;
    if (phase == 0) {
      shared.targets.fetch(args.rows, token, at.thread);
      TF_UNROLL
      for (const float value : values)
        largest = magnitude(value) > largest ? magnitude(value) : largest;
      shared.largest[at.thread] = largest;
      return;
    }
    if (first >= columns) return;
    const std::uint32_t* run = shared.largest + (at.thread - (at.thread % kRunThreads));
    for (int i = 0; i < kRunThreads; ++i) largest = run[i] > largest ? run[i] : largest;
    const float scale = fp8_scale(largest, args.power_of_two);
    device::Pack<std::uint8_t, kValues> codes;
    TF_UNROLL
    for (int i = 0; i < kValues; ++i) codes.items[i] = narrow_to_fp8(values[i] / scale);
    const auto write = [&](std::byte* to) {
      device::store_whole(reinterpret_cast<decltype(codes)*>(to + first), codes);
      if (first % kScaledRun == 0)
        reinterpret_cast<float*>(to + args.scales_at)[first / kScaledRun] = scale;
    };
    write(args.own + (token * args.rows.out_stride));
    for (int j = 0; shared.targets.has(args.rows, j); ++j) write(shared.targets.to(args.rows, j));
  }
};

/// So many `blocks` share each expert's padding.
template <class Unit>
struct Pad {
  static constexpr int kThreads = 256;
  static constexpr int kPhases = 1;
  struct Shared {};

  PadArgs args;
  int blocks;

  TF_HOST_DEVICE void operator()(int /*phase*/, Position at, Shared& /*shared*/) const {
    const std::int64_t step = std::int64_t{blocks} * kThreads;
    const std::int64_t expert = at.block / blocks;
    const std::int64_t start = ((at.block % blocks) * kThreads) + at.thread;
    const std::int64_t first = args.first(expert);
    const std::int64_t rows = args.length(expert);
    auto* to = reinterpret_cast<Unit*>(args.rows + (first * args.row_bytes));
    const std::int64_t units = rows * args.row_bytes / static_cast<std::int64_t>(sizeof(Unit));
    for (auto unit = start; unit < units; unit += step) to[unit] = Unit{};
    if (args.weights == nullptr) return;
    for (auto row = start; row < rows; row += step) args.weights[first + row] = 0.0F;
  }
};

}  // namespace tokenferry::ep
