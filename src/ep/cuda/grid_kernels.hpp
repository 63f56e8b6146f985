#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#include "ep/cuda/route_kernels.hpp"
#include "ep/cuda/row_kernels.hpp"
#include "ep/kernels.hpp"

namespace tokenferry::ep {

/// Chooses each kernel's variant and grid.
template <class Launcher>
class GridKernels final : public Kernels {
 public:
  explicit GridKernels(Launcher launcher) : launcher_(std::move(launcher)) {}

  [[nodiscard]] std::int64_t route_scratch(const Shape& shape, std::int64_t tokens) const override {
    return Tiling{tokens, shape.top_k, shape.bins()}.scratch();
  }

  void upload(const device::Copy& words, Stream stream) override {
    for (std::int64_t at = 0; at < words.bytes; at += sizeof Upload::words) {
      const auto bytes = std::min<std::int64_t>(words.bytes - at, sizeof Upload::words);
      Upload kernel{
          static_cast<std::uint32_t*>(words.to) + (at / 4), static_cast<int>(bytes / 4), {}};
      std::memcpy(kernel.words, static_cast<const std::byte*>(words.from) + at, bytes);
      launcher_.launch(kernel, 1, stream);
    }
  }

  void route(const RouteArgs& args, Stream stream) override {
    const Tiling tiling{args.tokens, args.shape.top_k, args.shape.bins()};
    launcher_.launch(NumberInTiles{args, tiling}, tiling.tiles(), stream);
    launcher_.launch(AddUpTiles{args, tiling}, divide_up(tiling.bins, AddUpTiles::kBins), stream);
    launcher_.launch(WriteSlots{args, tiling}, tiling.tiles(), stream);
    if (args.legs == nullptr) return;
    launcher_.launch(ListExports{args}, divide_up(args.tokens, ListExports::kThreads), stream);
  }

  void resolve(const ResolveArgs& args, std::int64_t items, Stream stream) override {
    launcher_.launch(Resolve{args, items}, divide_up(items, Resolve::kThreads), stream);
  }

  void pad(const PadArgs& args, Stream stream) override {
    const int blocks = args.counts != nullptr ? 8 : 1024;
    with_unit(args.rows, args.row_bytes, [&]<class Unit>(Unit) {
      launcher_.launch(Pad<Unit>{args, blocks}, std::int64_t{args.experts} * blocks, stream);
    });
  }

  void spread(const SpreadArgs& args, Stream stream) override {
    with_unit(args.out, low_bits(args), [&]<class Unit>(Unit) {
      const Segments segments{static_cast<int>(args.row_bytes / sizeof(Unit))};
      launcher_.launch(Spread<Unit>{args, segments}, args.arrivals * segments.count(), stream);
    });
  }

  void weigh(const WeighArgs& args, Stream stream) override {
    const std::int64_t bits = low_bits(args.rows) | address(args.others) | args.other_stride;
    with_pack(args.dtype, bits, [&]<class Element, int kCount>(device::Pack<Element, kCount> unit) {
      launcher_.launch(
          Weigh<Element, kCount>{args, static_cast<int>(args.rows.row_bytes / sizeof unit)},
          args.rows.arrivals, stream);
    });
  }

  void quantise(const QuantiseArgs& args, Stream stream) override {
    with_pack(args.dtype, low_bits(args.rows),
              [&]<class Element, int kCount>(device::Pack<Element, kCount>) {
                const Quantise<Element, kCount> kernel{
                    args, static_cast<int>(args.rows.row_bytes / sizeof(Element))};
                launcher_.launch(kernel, args.rows.arrivals * kernel.blocks_a_row(), stream);
              });
  }

  void sum(const SumArgs& args, Stream stream) override {
    with_pack(args.dtype, low_bits(args),
              [&]<class Element, int kCount>(device::Pack<Element, kCount> unit) {
                const Segments segments{static_cast<int>(args.row_bytes / sizeof unit)};
                launcher_.launch(Sum<Element, kCount>{args, segments},
                                 args.out_rows * segments.count(), stream);
              });
  }

  void run(const Raise& block, Stream stream) override { launcher_.launch(block, 1, stream); }
  void run(const Await& block, Stream stream) override { launcher_.launch(block, 1, stream); }
  void run(const Tally& block, Stream stream) override { launcher_.launch(block, 1, stream); }

  /// Loads every kernel. Loading one at its first launch may wait for a stream that waits for a
  /// flag.
  template <class Loader>
  static void load(const Loader& loader) {
    loader.template load<Upload, NumberInTiles, AddUpTiles, WriteSlots, ListExports, Resolve, Raise,
                         Await, Tally>();
    for (const int bits : {0, 2, 1}) {
      with_unit(nullptr, bits,
                [&]<class Unit>(Unit) { loader.template load<Spread<Unit>, Pad<Unit>>(); });
      for (const DType dtype : {kBFloat16, kFloat16, kFloat32}) {
        with_pack(dtype, bits, [&]<class Element, int kCount>(device::Pack<Element, kCount>) {
          loader.template load<Sum<Element, kCount>, Weigh<Element, kCount>,
                               Quantise<Element, kCount>>();
        });
      }
    }
  }

 private:
  static constexpr std::int64_t kWide = sizeof(device::Wide);

  static std::int64_t address(const void* pointer) {
    return reinterpret_cast<std::intptr_t>(pointer);
  }

  /// Has a bit set wherever an address or size does. What ranks send is always aligned; the
  /// caller's tensors may not be.
  template <class Args>
  static std::int64_t low_bits(const Args& args) {
    return address(args.sources.own) | args.sources.own_stride | address(args.out) |
           args.out_stride | args.row_bytes;
  }

  /// Calls `launch` with the widest unit that the alignment allows.
  template <class Launch>
  static void with_unit(const void* rows, std::int64_t bits, const Launch& launch) {
    if (device::all_multiples(kWide, rows, bits)) return launch(device::Wide{});
    if (device::all_multiples(2, rows, bits)) return launch(std::uint16_t{});
    launch(std::uint8_t{});
  }

  template <class Launch>
  static void with_pack(DType dtype, std::int64_t bits, const Launch& launch) {
    const auto as = [&]<class Element>(Element) {
      if (bits % kWide == 0) return launch(device::Pack<Element, kWide / sizeof(Element)>{});
      launch(device::Pack<Element, 1>{});
    };
    if (dtype == kBFloat16) return as(BFloat16{});
    if (dtype == kFloat16) return as(Float16{});
    as(0.0F);
  }

  Launcher launcher_;
};

}  // namespace tokenferry::ep
