#pragma once

#include <algorithm>

#include "kv/cuda/page_access.hpp"
#include "kv/mover.hpp"
#include "record/cuda/open_kernel.hpp"
#include "record/cuda/seal_kernels.hpp"

namespace tokenferry::kv {

template <class Unit>
using Measure = record::Measure<PageAccess<Unit>>;
template <class Unit>
using Seal = record::Seal<PageAccess<Unit>>;
template <class Unit>
using Open = record::Open<PageAccess<Unit>>;

/// One block, a thread a record: lays the records side by side, and writes their headers.
struct Arrange {
  static constexpr int kThreads = Piece::kMostRecords;
  static constexpr int kPhases = 2;
  struct Shared {
    std::uint32_t sizes[kThreads];
  };

  Piece piece;

  TF_HOST_DEVICE void operator()(int phase, device::Position at, Shared& shared) const {
    if (at.thread >= piece.records) return;
    if (phase == 0) {
      shared.sizes[at.thread] =
          record::arrange(piece.forms + (at.thread * piece.segments), piece.segments);
      return;
    }
    std::uint32_t offset = 0;
    for (int before = 0; before < at.thread; ++before) offset += shared.sizes[before];
    Task& task = piece.tasks[at.thread];
    task.offset = offset;
    piece.results[at.thread] = task.ticket.identity.header.record_bytes = shared.sizes[at.thread];
    *reinterpret_cast<record::Header*>(piece.buffer + offset) = task.ticket.identity.header;
  }
};

/// A block a record: zeroes the pages of one in which any segment failed, and tells the host.
template <class Unit>
struct ZeroFailed {
  static constexpr int kThreads = 128;
  static constexpr int kPhases = 1;
  struct Shared {};

  PageAccess<Unit> pages;

  TF_HOST_DEVICE void operator()(int /*phase*/, device::Position at, Shared& /*shared*/) const {
    if (pages.piece.tasks[at.block].failed == 0) return;
    if (at.thread == 0) pages.piece.results[at.block] = 1;
    for (std::uint32_t group = at.thread; group * record::kUnit < pages.view.chunk_bytes;
         group += kThreads) {
      pages.write(static_cast<int>(at.block), group, {});
    }
  }
};

/// Launches `Kernel` on each tensor, in the widest variant that its addresses allow.
template <template <class> class Kernel, class Launcher>
void launch_on_parts(const Launcher& launcher, const Layer& layer, const Piece& piece,
                     bool by_segment, Stream stream) {
  for (const PageView& view : layer.parts) {
    const auto aligned = [&](std::int64_t step) {
      return device::all_multiples(step, view.base, view.page_stride, view.run_bytes) &&
             std::all_of(view.strides, view.strides + view.dims,
                         [&](auto stride) { return stride % step == 0; });
    };
    const std::int64_t blocks = std::int64_t{piece.records} * (by_segment ? view.segments() : 1);
    if (aligned(sizeof(Wide))) {
      launcher.launch(Kernel<Wide>{{piece, view}}, blocks, stream);
    } else if (aligned(2)) {
      launcher.launch(Kernel<std::uint16_t>{{piece, view}}, blocks, stream);
    } else {
      launcher.launch(Kernel<std::uint8_t>{{piece, view}}, blocks, stream);
    }
  }
}

template <class Launcher>
void launch_piece(const Launcher& launcher, Direction direction, const Layer& layer,
                  const Piece& piece, Stream stream) {
  if (direction == Direction::load) {
    launch_on_parts<Open>(launcher, layer, piece, true, stream);
    launch_on_parts<ZeroFailed>(launcher, layer, piece, false, stream);
  } else {
    launch_on_parts<Measure>(launcher, layer, piece, true, stream);
    launcher.launch(Arrange{piece}, 1, stream);
    launch_on_parts<Seal>(launcher, layer, piece, true, stream);
  }
}

}  // namespace tokenferry::kv
