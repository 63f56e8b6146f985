#include "ep/kernels.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "core/int8.hpp"
#include "core/thread_pool.hpp"
#include "device/cpu/vectors.hpp"
#include "ep/cpu/routing.hpp"
#include "ep/resolve.hpp"

namespace tokenferry::ep {
namespace {

constexpr std::byte kNan{0xff};  // In every floating type.

std::span<const PlaneArgs> each(const Planes& planes) {
  return {planes.items, static_cast<std::size_t>(planes.count)};
}

void each_peer(const Signals& signals, void (Signals::*step)(int) const) {
  for (int destination = 0; signals.on() && destination < signals.ranks - 1; ++destination)
    (signals.*step)(signals.peer(destination));
}

void signal_sent(const Signals& signals) {
  if (signals.on()) signals.count_call();
  each_peer(signals, &Signals::signal_sent);
}

void compare_calls(const Signals& signals) {
  each_peer(signals, &Signals::compare);
  if (signals.on()) signals.conclude();
}

void fill_rows(const PlaneArgs& plane, std::int64_t first, std::int64_t end, std::byte value) {
  for (auto row = first; row < end; ++row) {
    std::fill_n(plane.out + (row * plane.out_stride), plane.bytes, value);
  }
}

/// Lists of the rows to which each of `count` rows is copied.
struct Copies {
  std::int64_t count;
  const std::int32_t* targets;
  int width;
  std::byte* out;
  std::int64_t out_stride;

  /// The first list from `number` on that has a target, or `end`.
  [[nodiscard]] std::int64_t wanted_from(std::int64_t number, std::int64_t end) const {
    while (number < end && targets[number * width] < 0) ++number;
    return number;
  }
};

/// One of those lists.
struct Targets {
  std::array<std::byte*, kMaxTopK> to{};
  const std::int32_t* rows = nullptr;
  int count = 0;

  void read(const Copies& copies, std::int64_t number) {
    rows = copies.targets + (number * copies.width);
    for (count = 0; count < copies.width && rows[count] >= 0; ++count) {
      to[count] = copies.out + (rows[count] * copies.out_stride);
    }
  }
};

/// A list of terms, with the rows found.
struct Addends {
  std::array<const std::byte*, kMaxTopK> rows{};
  std::array<float, kMaxTopK> weights{};
  int count = 0;

  /// Empty from `end` on.
  void read(const SumArgs& args, const PlaneArgs& plane, std::int64_t index, std::int64_t end) {
    const Term* terms = args.terms + (index * args.width);
    const bool listed = index < end && args.wanted(index);
    const bool weighted = args.weighted && &plane == args.planes.items;
    for (count = 0; listed && count < args.width && terms[count].row >= 0; ++count) {
      rows[count] = args.planes.row(plane, terms[count].rank, terms[count].row);
      weights[count] = weighted ? terms[count].weight : 1.0F;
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

  void route(const RouteArgs& args, Stream /*stream*/) override { cpu::route(args); }

  // The CPU's windows are in host memory, so the outbox serves all peers.
  void send(const SendArgs& args, Stream /*stream*/) override {
    if (args.routes) {
      RouteArgs route = args.route;
      if (args.signals.on()) {
        route.posted_counts = args.signals.links[args.signals.peer(0)].counts;
        route.posted_slots = args.signals.links[args.signals.peer(0)].slots;
      }
      cpu::route(route);
    }
    const std::int64_t stride = args.planes.sent_stride;
    if (args.own != nullptr) {
      send_own_copies(args);
    } else if (args.outbox != nullptr) {
      for (const PlaneArgs& plane : each(args.planes)) {
        copy({args.tokens, args.exports, args.width, args.outbox + plane.at, stride}, plane.bytes,
             args.outbox_rows, [&](auto token) { return plane.data + (token * plane.stride); });
      }
    }
    signal_sent(args.signals);
  }

  void lay_out(const LayoutArgs& args, Stream /*stream*/) override {
    compare_calls(args.signals);
    if (args.lays_out) cpu::lay_out(args);
    if (args.releases) each_peer(args.signals, &Signals::signal_read);
  }

  void receive(const ReceiveArgs& args, Stream /*stream*/) override {
    const ResolveArgs& lists = args.lists;
    if (args.resolves) resolve(args);
    const bool failed = !args.resolves && args.signals.failed();
    for (int i = 0; i < args.planes.count && !failed; ++i) {
      const PlaneArgs& plane = args.planes.items[i];
      const Copies copies{lists.arrivals, lists.targets, lists.shape.top_k, plane.out,
                          plane.out_stride};
      if (args.transposes(i)) {
        transpose_scales(args, copies);
      } else if (args.weighted && i == 0) {
        weigh(args, copies);
      } else {
        copy(copies, plane.bytes, args.rows,
             [&](auto number) { return args.source(plane, number); });
      }
    }
    const std::int32_t* offsets = lists.tables.offsets;
    const int experts = lists.shape.local();
    for (int expert = 0; args.zeroes_padding && expert < experts; ++expert) {
      fill(args, offsets[expert] + lists.tables.counts[expert], offsets[expert + 1], {});
    }
    if (args.zeroes_tail) fill(args, offsets[experts], args.rows, {});
    if (failed) fill(args, 0, args.rows, kNan);
    each_peer(args.signals, &Signals::signal_read);
  }

  void sum(const SumArgs& args, Stream /*stream*/) override {
    const bool sends = args.live != nullptr;
    for (std::int64_t i = 0; i < args.late.tokens * args.late.top_k; ++i) args.late.apply(i);
    if (!sends) compare_calls(args.signals);
    for (const PlaneArgs& plane : each(args.planes)) {
      !sends&& args.signals.failed() ? fill_rows(plane, 0, args.lists, kNan) : add(args, plane);
    }
    sends ? signal_sent(args.signals) : each_peer(args.signals, &Signals::signal_read);
  }

 private:
  template <class Source>
  void copy(const Copies& copies, std::int64_t bytes, std::int64_t out_rows, const Source& source) {
    const auto stores = device::stores_for(out_rows * bytes);
    threads_.for_ranges(copies.count, bytes * copies.width, [&](auto begin, auto end) {
      Targets targets;
      for (auto number = copies.wanted_from(begin, end); number < end;) {
        targets.read(copies, number);
        const auto next = copies.wanted_from(number + 1, end);
        vectors_.copy({source(number), targets.to.data(), targets.count, bytes,
                       next < end ? source(next) : nullptr},
                      stores);
        number = next;
      }
      vectors_.fence();
    });
  }

  void send_own_copies(const SendArgs& args) {
    const PlaneArgs& plane = args.planes.items[0];
    const std::int64_t stride = args.planes.sent_stride;
    const Copies copies{args.tokens, args.exports, args.width, args.outbox, stride};
    const auto stores = device::stores_for(args.outbox_rows * stride);
    const auto plain = +[](std::uint32_t largest) { return fp8_scale(largest, false); };
    const auto rounded = +[](std::uint32_t largest) { return fp8_scale(largest, true); };
    const auto fp8_rule = args.power_of_two ? rounded : plain;
    const auto quantise = args.int8 ? vectors_.quantise_to_int8 : vectors_.quantise;
    threads_.for_ranges(args.tokens, 4 * plane.bytes, [&](auto begin, auto end) {
      Targets targets;
      for (auto token = begin; token < end; ++token) {
        std::byte* own = args.own + (token * stride);
        const std::byte* from = plane.data + (token * plane.stride);
        if (args.quantises) {
          quantise(plane.dtype, {from, plane.bytes / plane.dtype.bytes(), own,
                                 reinterpret_cast<float*>(own + args.scales_at),
                                 args.int8 ? int8_scale : fp8_rule});
        } else {
          std::memcpy(own, from, plane.bytes);
        }
        targets.read(copies, token);
        if (targets.count == 0) continue;
        vectors_.copy({own, targets.to.data(), targets.count, stride, nullptr}, stores);
      }
      vectors_.fence();
    });
  }

  void resolve(const ReceiveArgs& args) {
    const ResolveArgs& lists = args.lists;
    threads_.for_ranges(lists.arrivals, 64 * std::int64_t{lists.shape.top_k},
                        [&](auto begin, auto end) {
                          for (auto number = begin; number < end; ++number)
                            resolve_arrival(lists, number);
                        });
    for (int expert = 0; expert <= lists.shape.local(); ++expert) describe_expert(lists, expert);
    for (int expert = 0; expert < lists.shape.local(); ++expert) args.add_running_count(expert);
  }

  static void transpose_scales(const ReceiveArgs& args, const Copies& copies) {
    for (std::int64_t number = 0; number < copies.count; ++number) {
      const std::int32_t* rows = copies.targets + (number * copies.width);
      for (int j = 0; j < copies.width && rows[j] >= 0; ++j) {
        const std::byte* scales = args.source(args.planes.items[1], number);
        for (int word = 0; word < args.scale_words(); ++word) {
          args.write_scale_word(scales, rows[j], word);
        }
      }
    }
  }

  void weigh(const ReceiveArgs& args, const Copies& copies) {
    const PlaneArgs& plane = args.planes.items[0];
    const auto stores = device::stores_for(args.rows * plane.bytes);
    const auto other = [&](std::int32_t row) {
      return args.others != nullptr && row >= 0 ? args.others + (row * args.other_stride) : nullptr;
    };
    threads_.for_ranges(copies.count, plane.bytes * copies.width, [&](auto begin, auto end) {
      Targets targets;
      for (auto number = copies.wanted_from(begin, end); number < end;) {
        targets.read(copies, number);
        const auto next = copies.wanted_from(number + 1, end);
        const std::int32_t after = next < end ? copies.targets[next * copies.width] : -1;
        for (int i = 0; i < targets.count; ++i) {
          const std::int32_t row = targets.rows[i];
          const float dot = vectors_.scale(
              plane.dtype,
              {args.source(plane, number), args.lists.weights[row], targets.to[i], plane.bytes,
               other(row), other(i + 1 < targets.count ? targets.rows[i + 1] : after)},
              stores);
          if (args.others != nullptr) args.row_values[row] = dot;
        }
        number = next;
      }
      vectors_.fence();
    });
  }

  static void fill(const ReceiveArgs& args, std::int64_t first, std::int64_t end, std::byte value) {
    for (const PlaneArgs& plane : each(args.planes)) fill_rows(plane, first, end, value);
    if (args.row_values == nullptr) return;
    std::fill_n(reinterpret_cast<std::byte*>(args.row_values + first), (end - first) * 4, value);
  }

  void add(const SumArgs& args, const PlaneArgs& plane) {
    const auto stores = device::stores_for(args.lists * plane.bytes);
    threads_.for_ranges(args.lists, plane.bytes * args.width, [&](auto begin, auto end) {
      std::array<Addends, 2> lists;
      lists[begin % 2].read(args, plane, begin, end);
      for (auto index = begin; index < end; ++index) {
        const Addends& now = lists[index % 2];
        Addends& next = lists[(index + 1) % 2];
        next.read(args, plane, index + 1, end);
        if (!args.wanted(index)) continue;
        vectors_.sum(plane.dtype,
                     {now.rows.data(), now.weights.data(), now.count, args.out(plane, index),
                      plane.bytes, next.rows.data(), next.count},
                     stores);
      }
      vectors_.fence();
    });
  }

  ThreadPool threads_;
  device::Vectors vectors_;
};

}  // namespace

std::unique_ptr<Kernels> cpu_kernels(int threads) { return std::make_unique<CpuKernels>(threads); }

}  // namespace tokenferry::ep
