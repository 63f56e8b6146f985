#include "ep/kernels.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/thread_pool.hpp"
#include "device/cpu/vectors.hpp"
#include "ep/resolve.hpp"

namespace tokenferry::ep {
namespace {

void route_token(const RouteArgs& args, std::int64_t token) {
  const Shape& shape = args.shape;
  std::array<int, kMaxTopK> owners{};
  auto* owners_end = owners.data();
  args.exported[token] = -1;
  for (int k = 0; k < shape.top_k; ++k) {
    const std::int64_t position = (token * shape.top_k) + k;
    const std::int64_t id = args.ids.id(token, k);
    const int bin = bin_of(shape, id);
    Slot slot{-1, -1, -1, 0.0F};
    if (bin == shape.bad_bin()) {
      if (args.counts[bin]++ == 0) *args.first_bad = {position, id};
    } else if (bin >= 0) {
      slot = {bin, args.counts[bin]++, -1, args.weights.weight(token, k)};
      const int owner = shape.placement.owner(bin);
      if (shape.invariant || std::find(owners.data(), owners_end, owner) == owners_end) {
        *owners_end++ = owner;
        slot.reply = args.counts[shape.reply_bin(owner)]++;
      }
      if (owner != shape.rank) args.exported[token] = static_cast<std::int32_t>(token);
    }
    args.slots[position] = slot;
  }
}

/// A list of terms, with the rows found.
struct Addends {
  std::array<const std::byte*, kMaxTopK> rows{};
  std::array<float, kMaxTopK> weights{};
  int count = 0;

  /// Empty from `end` on.
  void read(const SumArgs& args, std::int64_t index, std::int64_t end) {
    const Term* terms = args.terms + (index * args.width);
    for (count = 0; index < end && count < args.width && terms[count].row >= 0; ++count) {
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
  }

  void resolve(const ResolveArgs& args, Stream /*stream*/) override {
    threads_.for_ranges(resolve_items(args), 64 * std::int64_t{args.shape.top_k},
                        [&](auto begin, auto end) {
                          for (auto item = begin; item < end; ++item) resolve_item(args, item);
                        });
  }

  void pad(const PadArgs& args, Stream /*stream*/) override {
    for (int expert = 0; expert < args.experts; ++expert) {
      const std::int64_t first = args.offsets[expert] + args.counts[expert];
      const std::int64_t rows = args.offsets[expert + 1] - first;
      std::fill_n(args.rows + (first * args.row_bytes), rows * args.row_bytes, std::byte{0});
      std::fill_n(args.weights + first, rows, 0.0F);
    }
  }

  void spread(const SpreadArgs& args, Stream /*stream*/) override {
    const auto stores = device::stores_for(args.out_rows * args.row_bytes);
    threads_.for_ranges(args.arrivals, args.row_bytes * args.width, [&](auto begin, auto end) {
      const auto wanted_from = [&](std::int64_t number) {
        while (number < end && args.targets[number * args.width] < 0) ++number;
        return number;
      };
      std::array<std::byte*, kMaxTopK> to{};
      for (auto number = wanted_from(begin); number < end;) {
        const std::int32_t* targets = args.targets + (number * args.width);
        int count = 0;
        for (; count < args.width && targets[count] >= 0; ++count) {
          to[count] = args.out + (targets[count] * args.out_stride);
        }
        const auto next = wanted_from(number + 1);
        vectors_.copy({args.source(number), to.data(), count, args.row_bytes,
                       next < end ? args.source(next) : nullptr},
                      stores);
        number = next;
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
        vectors_.sum(
            args.dtype,
            {now.rows.data(), now.weights.data(), now.count, args.out + (index * args.out_stride),
             args.row_bytes, next.rows.data(), next.count},
            stores);
      }
      vectors_.fence();
    });
  }

 private:
  ThreadPool threads_;
  device::Vectors vectors_;
};

}  // namespace

std::unique_ptr<Kernels> cpu_kernels(int threads) { return std::make_unique<CpuKernels>(threads); }

}  // namespace tokenferry::ep
