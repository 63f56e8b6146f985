#include "ep/kernels.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/thread_pool.hpp"
#include "device/cpu/vectors.hpp"
#include "ep/resolve.hpp"

namespace tokenferry::ep {
namespace {

/// The bins that a token has counted itself into.
class Seen {
 public:
  bool first_time(int bin) {
    if (std::find(bins_.data(), end_, bin) != end_) return false;
    *end_++ = bin;
    return true;
  }

 private:
  std::array<int, kMaxTopK> bins_{};
  int* end_ = bins_.data();
};

void route_token(const RouteArgs& args, std::int64_t token) {
  const Shape& shape = args.shape;
  Seen owners;
  Seen legs;
  bool leaves = false;
  for (int k = 0; k < shape.top_k; ++k) {
    const std::int64_t position = (token * shape.top_k) + k;
    const std::int64_t id = args.ids.id(token, k);
    const int bin = bin_of(args, position, id);
    Slot slot{-1, -1, -1, 0.0F};
    int leg_row = -1;
    if (bin == shape.bad_bin()) {
      if (args.counts[bin]++ == 0) *args.first_bad = {position, id};
    } else if (bin >= 0) {
      slot = {bin, args.counts[bin]++, -1, args.weights.weight(token, k)};
      const int owner = shape.placement.owner(bin);
      if (shape.invariant || owners.first_time(owner)) {
        slot.reply = args.counts[shape.reply_bin(owner)]++;
      }
      leaves = leaves || owner != shape.rank;
      const int leg = args.legs != nullptr ? args.legs[owner] : -1;
      if (leg >= 0 && legs.first_time(leg)) leg_row = args.counts[shape.leg_bin(leg)]++;
    }
    args.slots[position] = slot;
    if (args.legs != nullptr) args.leg_rows[position] = leg_row;
  }
  if (args.legs == nullptr && args.exports != nullptr) {
    args.exports[token] = leaves ? static_cast<std::int32_t>(token) : -1;
  }
}

/// The rows that one arrival goes to.
struct Targets {
  std::array<std::byte*, kMaxTopK> to{};
  const std::int32_t* rows = nullptr;
  int count = 0;

  void read(const SpreadArgs& args, std::int64_t number) {
    rows = args.targets + (number * args.width);
    for (count = 0; count < args.width && rows[count] >= 0; ++count) {
      to[count] = args.out + (rows[count] * args.out_stride);
    }
  }
};

/// The first arrival from `number` on that has a target, or `end`.
std::int64_t wanted_from(const SpreadArgs& args, std::int64_t number, std::int64_t end) {
  while (number < end && args.targets[number * args.width] < 0) ++number;
  return number;
}

/// A list of terms, with the rows found.
struct Addends {
  std::array<const std::byte*, kMaxTopK> rows{};
  std::array<float, kMaxTopK> weights{};
  int count = 0;

  /// Empty from `end` on.
  void read(const SumArgs& args, std::int64_t index, std::int64_t end) {
    const Term* terms = args.terms + (index * args.width);
    const bool listed = index < end && args.wanted(index);
    for (count = 0; listed && count < args.width && terms[count].row >= 0; ++count) {
      rows[count] = args.sources.row(terms[count].rank, terms[count].row);
      weights[count] = args.weighted ? terms[count].weight : 1.0F;
    }
  }
};

class CpuKernels final : public Kernels {
 public:
  explicit CpuKernels(int threads)
      : threads_(threads), vectors_(device::supported_vectors().front()) {}

  [[nodiscard]] std::int64_t route_scratch(const Shape& /*shape*/,
                                           std::int64_t /*tokens*/) const override {
    return 0;
  }

  void upload(const device::Copy& words, Stream /*stream*/) override {
    std::memcpy(words.to, words.from, words.bytes);
  }

  void route(const RouteArgs& args, Stream /*stream*/) override {
    std::fill_n(args.counts, args.shape.bins(), 0);
    for (std::int64_t token = 0; token < args.tokens; ++token) route_token(args, token);
    for (std::int64_t token = 0; args.legs != nullptr && token < args.tokens; ++token) {
      list_exports(args, token);
    }
    args.counts[args.shape.tokens_bin()] = static_cast<std::int32_t>(args.tokens);
    if (args.posted_counts != nullptr)
      std::copy_n(args.counts, args.shape.bins(), args.posted_counts);
    if (args.posted_slots != nullptr) {
      std::copy_n(args.slots, args.tokens * args.shape.top_k, args.posted_slots);
    }
  }

  void resolve(const ResolveArgs& args, std::int64_t items, Stream /*stream*/) override {
    threads_.for_ranges(items, 64 * std::int64_t{args.shape.top_k}, [&](auto begin, auto end) {
      for (auto item = begin; item < end; ++item) resolve_item(args, item);
    });
  }

  void pad(const PadArgs& args, Stream /*stream*/) override {
    for (int expert = 0; expert < args.experts; ++expert) {
      const std::int64_t first = args.first(expert);
      const std::int64_t rows = args.length(expert);
      std::fill_n(args.rows + (first * args.row_bytes), rows * args.row_bytes, std::byte{0});
      if (args.weights != nullptr) std::fill_n(args.weights + first, rows, 0.0F);
    }
  }

  void spread(const SpreadArgs& args, Stream /*stream*/) override {
    const auto stores = device::stores_for(args.out_rows * args.row_bytes);
    threads_.for_ranges(args.arrivals, args.row_bytes * args.width, [&](auto begin, auto end) {
      Targets targets;
      for (auto number = wanted_from(args, begin, end); number < end;) {
        targets.read(args, number);
        const auto next = wanted_from(args, number + 1, end);
        vectors_.copy({args.source(number), targets.to.data(), targets.count, args.row_bytes,
                       next < end ? args.source(next) : nullptr},
                      stores);
        number = next;
      }
      vectors_.fence();
    });
  }

  void weigh(const WeighArgs& args, Stream /*stream*/) override {
    const SpreadArgs& rows = args.rows;
    const auto stores = device::stores_for(rows.out_rows * rows.row_bytes);
    const auto other = [&](std::int32_t row) {
      return args.others != nullptr && row >= 0 ? args.others + (row * args.other_stride) : nullptr;
    };
    threads_.for_ranges(rows.arrivals, rows.row_bytes * rows.width, [&](auto begin, auto end) {
      Targets targets;
      for (auto number = wanted_from(rows, begin, end); number < end;) {
        targets.read(rows, number);
        const auto next = wanted_from(rows, number + 1, end);
        const std::int32_t after = next < end ? rows.targets[next * rows.width] : -1;
        for (int i = 0; i < targets.count; ++i) {
          const std::int32_t row = targets.rows[i];
          const float dot = vectors_.scale(
              args.dtype,
              {rows.source(number), args.weights[row], targets.to[i], rows.row_bytes, other(row),
               other(i + 1 < targets.count ? targets.rows[i + 1] : after)},
              stores);
          if (args.others != nullptr) args.dots[row] = dot;
        }
        number = next;
      }
      vectors_.fence();
    });
  }

  void quantise(const QuantiseArgs& args, Stream /*stream*/) override {
    const SpreadArgs& rows = args.rows;
    const auto stores = device::stores_for(rows.out_rows * rows.out_stride);
    const auto plain = +[](std::uint32_t largest) { return fp8_scale(largest, false); };
    const auto rounded = +[](std::uint32_t largest) { return fp8_scale(largest, true); };
    threads_.for_ranges(rows.arrivals, 4 * rows.row_bytes, [&](auto begin, auto end) {
      Targets targets;
      for (auto token = begin; token < end; ++token) {
        std::byte* own = args.own + (token * rows.out_stride);
        vectors_.quantise(args.dtype, {rows.source(token), rows.row_bytes / args.dtype.bytes(), own,
                                       reinterpret_cast<float*>(own + args.scales_at),
                                       args.power_of_two ? rounded : plain});
        targets.read(rows, token);
        if (targets.count == 0) continue;
        vectors_.copy({own, targets.to.data(), targets.count, rows.out_stride, nullptr}, stores);
      }
      vectors_.fence();
    });
  }

  void sum(const SumArgs& args, Stream /*stream*/) override {
    const auto stores = device::stores_for(args.out_rows * args.row_bytes);
    threads_.for_ranges(args.out_rows, args.row_bytes * args.width, [&](auto begin, auto end) {
      std::array<Addends, 2> lists;
      lists[begin % 2].read(args, begin, end);
      for (auto index = begin; index < end; ++index) {
        const Addends& now = lists[index % 2];
        Addends& next = lists[(index + 1) % 2];
        next.read(args, index + 1, end);
        if (!args.wanted(index)) continue;
        vectors_.sum(
            args.dtype,
            {now.rows.data(), now.weights.data(), now.count, args.out + (index * args.out_stride),
             args.row_bytes, next.rows.data(), next.count},
            stores);
      }
      vectors_.fence();
    });
  }

  void run(const Raise& block, Stream /*stream*/) override { device::run_block(block); }
  void run(const Await& block, Stream /*stream*/) override { device::run_block(block); }
  void run(const Tally& block, Stream /*stream*/) override { device::run_block(block); }

 private:
  ThreadPool threads_;
  device::Vectors vectors_;
};

}  // namespace

std::unique_ptr<Kernels> cpu_kernels(int threads) { return std::make_unique<CpuKernels>(threads); }

}  // namespace tokenferry::ep
