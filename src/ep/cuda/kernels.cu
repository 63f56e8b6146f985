#include <algorithm>
#include <cstring>

#include "device/cuda/launcher.hpp"
#include "ep/cuda/receive.cuh"
#include "ep/cuda/send.cuh"
#include "ep/cuda/sum.cuh"
#include "ep/kernels.hpp"

namespace tokenferry::ep {

/// The words travel as the kernel's argument. So no host buffer has to outlive the call, and no
/// copy engine first finishes a piece of something else.
struct Words {
  static constexpr int kMost = 768;

  std::uint32_t* to;
  std::uint32_t words[kMost];
};

__global__ void __launch_bounds__(Words::kMost) upload_words(const __grid_constant__ Words args) {
  args.to[threadIdx.x] = args.words[threadIdx.x];
}

namespace {

/// Chooses each kernel and its grid.
class CudaKernels final : public Kernels {
 public:
  explicit CudaKernels(int index) : launcher_(index) {
    launcher_.load(upload_words, route_few, number_tiles, scan_tiles, finish_tiles, send_rows,
                   send_fp8, send_int8, receive_static, receive_rows, receive_weighted, sum_rows,
                   sum_static);
  }

  [[nodiscard]] bool waits_for_peers() const override { return true; }
  [[nodiscard]] std::int64_t route_scratch(const Shape& shape, std::int64_t tokens) const override {
    return std::int64_t{Tiling(shape.top_k, tokens).tiles} * shape.bins();
  }

  void upload(const device::Copy& words, Stream stream) override {
    for (std::int64_t at = 0; at < words.bytes; at += sizeof Words::words) {
      const auto bytes = std::min<std::int64_t>(words.bytes - at, sizeof Words::words);
      Words args{static_cast<std::uint32_t*>(words.to) + (at / 4), {}};
      std::memcpy(args.words, static_cast<const std::byte*>(words.from) + at, bytes);
      launcher_.launch(upload_words, {1, static_cast<int>(bytes / 4)}, stream, args);
    }
  }

  void route(const RouteArgs& args, Stream stream) override {
    const Tiling tiling(args.shape.top_k, args.tokens);
    if (tiling.one_block) return launcher_.launch(route_few, {1, kRouteThreads}, stream, args);
    const device::Grid tiles{divide_up(tiling.tiles, kRouteWarps), kRouteThreads};
    launcher_.launch(number_tiles, tiles, stream, args);
    launcher_.launch(scan_tiles, {divide_up(args.shape.bins(), kRouteWarps), kRouteThreads}, stream,
                     args);
    launcher_.launch(finish_tiles, tiles, stream, args);
  }

  void send(const SendArgs& args, Stream stream) override {
    const bool moves_rows = args.outbox != nullptr || args.own != nullptr;
    device::Grid grid = rows_grid(moves_rows ? args.tokens : 0, args.planes,
                                  args.quantises ? kSumUnits : kInFlight, args.signals);
    if (args.routes) {
      if (!Tiling(args.route.shape.top_k, args.tokens).one_block) route(args.route, stream);
      grid = {grid.blocks + 1, kRouteThreads};
    }
    const auto quantising = args.int8 ? send_int8 : send_fp8;
    launcher_.launch(args.quantises ? quantising : send_rows, grid, stream, args);
  }

  void lay_out(const LayoutArgs& args, Stream stream) override {
    launcher_.launch(receive_static, {1, kLayoutThreads}, stream, args);
  }

  void receive(const ReceiveArgs& args, Stream stream) override {
    const std::int64_t items =
        std::max({args.lists.arrivals, args.zeroes_tail || args.zeroes_padding ? args.rows : 0,
                  std::int64_t{1}});
    launcher_.launch(args.weighted ? receive_weighted : receive_rows,
                     rows_grid(items, args.planes, kInFlight, args.signals), stream, args);
  }

  void sum(const SumArgs& args, Stream stream) override {
    const bool waits = args.signals.on() && args.live == nullptr;
    const std::int64_t items = std::max(args.lists, divide_up(args.late.tokens, 4));
    launcher_.launch(waits ? sum_static : sum_rows,
                     rows_grid(items, args.planes, kSumUnits, args.signals, 2), stream, args);
  }

 private:
  /// A block for each item, with threads enough to take `units` each of a row in one round. A
  /// kernel that signals gets at least one block. It may wait, so it leaves a quarter of the GPU to
  /// others: an SM holds two blocks that sum, and four of any other kind.
  [[nodiscard]] device::Grid rows_grid(std::int64_t items, const Planes& planes, int units,
                                       const Signals& signals, int blocks_an_sm = 4) const {
    const std::int64_t threads = round_up(divide_up(planes.items[0].bytes, kWide * units), kWarp);
    const std::int64_t wave = std::int64_t{launcher_.multiprocessors()} * blocks_an_sm;
    return {signals.on() ? std::clamp<std::int64_t>(items, 1, wave * 3 / 4)
                         : std::min(items, wave * 64),
            static_cast<int>(std::min<std::int64_t>(threads, kRowThreads))};
  }

  device::Launcher launcher_;
};

}  // namespace

std::unique_ptr<Kernels> cuda_kernels(int index) { return std::make_unique<CudaKernels>(index); }

}  // namespace tokenferry::ep
