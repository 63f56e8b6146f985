#pragma once

#include <algorithm>

#include "device/cuda/grid.hpp"
#include "kv/mover.hpp"
#include "kv/page_view.hpp"

namespace tokenferry::kv {

/// One tensor's pages, and the records in device memory that they go to or come from.
struct PageArgs {
  Direction direction;
  PageView view;
  std::byte* records;  ///< Side by side.
  std::int64_t record_bytes;
  int chunk_pages;
  int skipped;  ///< Pages of the first record that are left out.
  const std::int32_t* ids;
  int count;
};

/// A block moves a page at a time, kInFlight loads a thread before the first store.
template <class Unit>
struct MovePages {
  static constexpr int kThreads = 256;
  static constexpr int kInFlight = 4;
  static constexpr int kPhases = 1;
  struct Shared {};

  PageArgs args;
  int blocks;

  TF_HOST_DEVICE void operator()(int /*phase*/, device::Position at, Shared& /*shared*/) const {
    const PageView& view = args.view;
    const bool load = args.direction == Direction::load;
    const auto units = static_cast<std::uint32_t>(view.page_bytes / sizeof(Unit));
    const auto run_units = static_cast<std::uint32_t>(view.run_bytes / sizeof(Unit));
    for (auto i = static_cast<int>(at.block); i < args.count; i += blocks) {
      const int position = args.skipped + i;
      std::byte* page = view.page(args.ids[i]);
      auto* stored =
          reinterpret_cast<Unit*>(args.records + (position / args.chunk_pages * args.record_bytes) +
                                  view.in_record(position % args.chunk_pages));
      for (std::uint32_t first = at.thread; first < units; first += kThreads * kInFlight) {
        Unit values[kInFlight] = {};
        Unit* to[kInFlight] = {};
        TF_UNROLL
        for (int j = 0; j < kInFlight; ++j) {
          const std::uint32_t unit = first + (j * kThreads);
          if (unit >= units) continue;
          auto* placed = reinterpret_cast<Unit*>(page + view.run_offset(unit / run_units)) +
                         (unit % run_units);
          values[j] = *(load ? stored + unit : placed);
          to[j] = load ? placed : stored + unit;
        }
        TF_UNROLL
        for (int j = 0; j < kInFlight; ++j) {
          if (to[j] != nullptr) *to[j] = values[j];
        }
      }
    }
  }
};

/// Launches the widest variant that the addresses allow.
template <class Launcher>
void launch_pages(const Launcher& launcher, const PageArgs& args, Stream stream) {
  // Device memory is many times as fast as the host link, so a few blocks keep up with it.
  const int blocks = std::min(args.count, 64);
  const PageView& view = args.view;
  const auto aligned = [&](std::int64_t step) {
    return device::all_multiples(step, view.base, view.page_stride, view.run_bytes,
                                 view.record_at) &&
           std::all_of(view.strides, view.strides + view.dims,
                       [&](auto stride) { return stride % step == 0; });
  };
  if (aligned(sizeof(device::Wide))) {
    launcher.launch(MovePages<device::Wide>{args, blocks}, blocks, stream);
  } else if (aligned(4)) {
    launcher.launch(MovePages<std::uint32_t>{args, blocks}, blocks, stream);
  } else if (aligned(2)) {
    launcher.launch(MovePages<std::uint16_t>{args, blocks}, blocks, stream);
  } else {
    launcher.launch(MovePages<std::uint8_t>{args, blocks}, blocks, stream);
  }
}

}  // namespace tokenferry::kv
