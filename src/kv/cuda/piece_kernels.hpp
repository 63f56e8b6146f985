#pragma once

#include <algorithm>

#include "kv/cuda/load_kernels.hpp"
#include "kv/cuda/save_kernels.hpp"
#include "kv/mover.hpp"

namespace tokenferry::kv {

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
