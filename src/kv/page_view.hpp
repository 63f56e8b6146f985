#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.hpp"
#include "tokenferry/tensor.hpp"

namespace tokenferry::kv {

/// One tensor's pages. In logical row-major order a page is a series of equal contiguous runs, and
/// `extents` and `strides` place those runs, innermost first. Everything is in bytes.
struct PageView {
  std::byte* base = nullptr;
  std::int64_t page_stride = 0;
  std::int64_t page_bytes = 0;
  std::int64_t run_bytes = 0;
  std::int64_t record_at = 0;  ///< Where this tensor's pages start in a record.
  int dims = 0;
  std::uint32_t extents[TensorView::kMaxDims] = {};
  std::int64_t strides[TensorView::kMaxDims] = {};

  [[nodiscard]] TF_HOST_DEVICE std::byte* page(std::int64_t id) const {
    return base + (id * page_stride);
  }

  [[nodiscard]] TF_HOST_DEVICE std::int64_t run_offset(std::uint32_t run) const {
    std::int64_t offset = 0;
    for (int dim = 0; dim + 1 < dims; ++dim) {
      offset += (run % extents[dim]) * strides[dim];
      run /= extents[dim];
    }
    return dims == 0 ? 0 : offset + (run * strides[dims - 1]);
  }

  /// Where a chunk's `index`-th page lies in its record.
  [[nodiscard]] TF_HOST_DEVICE std::int64_t in_record(std::int64_t index) const {
    return record_at + (index * page_bytes);
  }
};

}  // namespace tokenferry::kv
