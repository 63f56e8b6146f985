#pragma once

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
    const Upload kernel{static_cast<std::uint32_t*>(words.to),
                        static_cast<const std::uint32_t*>(words.from), words.bytes / 4};
    launcher_.launch(kernel, divide_up(kernel.count, Upload::kThreads), stream);
  }

  void route(const RouteArgs& args, Stream stream) override {
    const Tiling tiling{args.tokens, args.shape.top_k, args.shape.bins()};
    launcher_.launch(NumberInTiles{args, tiling}, tiling.tiles(), stream);
    launcher_.launch(AddUpTiles{args, tiling}, divide_up(tiling.bins, AddUpTiles::kBins), stream);
    launcher_.launch(WriteSlots{args, tiling}, tiling.tiles(), stream);
  }

  void resolve(const ResolveArgs& args, Stream stream) override {
    launcher_.launch(Resolve{args}, divide_up(resolve_items(args), Resolve::kThreads), stream);
  }

  void pad(const PadArgs& args, Stream stream) override {
    const std::int64_t blocks = std::int64_t{args.experts} * Pad<Wide>::kBlocks;
    if (device::all_multiples(kWide, args.rows, args.row_bytes)) {
      launcher_.launch(Pad<Wide>{args}, blocks, stream);
    } else {
      launcher_.launch(Pad<std::uint16_t>{args}, blocks, stream);
    }
  }

  void spread(const SpreadArgs& args, Stream stream) override {
    if (wide(args)) {
      launch_rows<Spread<Wide>>(args, args.arrivals, kWide, stream);
    } else {
      launch_rows<Spread<std::uint16_t>>(args, args.arrivals, 2, stream);
    }
  }

  void sum(const SumArgs& args, Stream stream) override {
    if (args.dtype == kBFloat16) {
      sum_as<BFloat16>(args, stream);
    } else if (args.dtype == kFloat16) {
      sum_as<Float16>(args, stream);
    } else {
      sum_as<float>(args, stream);
    }
  }

 private:
  using Wide = device::Wide;
  static constexpr std::int64_t kWide = sizeof(Wide);

  /// Outboxes are always aligned; the caller's tensors may not be.
  template <class Args>
  static bool wide(const Args& args) {
    return device::all_multiples(kWide, args.sources.own, args.sources.own_stride, args.out,
                                 args.out_stride, args.row_bytes);
  }

  template <class Element>
  void sum_as(const SumArgs& args, Stream stream) {
    if (wide(args)) {
      launch_rows<Sum<Element, kWide / sizeof(Element)>>(args, args.out_rows, kWide, stream);
    } else {
      launch_rows<Sum<Element, 1>>(args, args.out_rows, sizeof(Element), stream);
    }
  }

  template <class Kernel, class Args>
  void launch_rows(const Args& args, std::int64_t rows, std::int64_t unit_bytes, Stream stream) {
    const Segments segments{static_cast<int>(args.row_bytes / unit_bytes)};
    launcher_.launch(Kernel{args, segments}, rows * segments.count(), stream);
  }

  Launcher launcher_;
};

}  // namespace tokenferry::ep
