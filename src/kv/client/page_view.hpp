#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.hpp"
#include "record/format.hpp"
#include "tokenferry/tensor.hpp"

namespace tokenferry::kv {

/// One tensor's pages. In logical row-major order a page is a series of equal contiguous runs, and
/// `extents` and `strides` place those runs, innermost first. Everything is in bytes.
struct PageView {
  std::byte* base = nullptr;
  std::int64_t page_stride = 0;
  std::int64_t page_bytes = 0;
  std::int64_t run_bytes = 0;
  std::uint32_t chunk_bytes = 0;    ///< Of one chunk's pages, which are cut into segments.
  std::uint32_t first_segment = 0;  ///< Their first one's number in the record.
  std::uint32_t address_bits = 0;   ///< The OR of `base` and all strides, for their alignment.
  bool packed = false;
  int dims = 0;
  std::uint32_t extents[TensorView::kMaxDims] = {};
  std::int64_t strides[TensorView::kMaxDims] = {};

  [[nodiscard]] TF_HOST_DEVICE std::byte* page(std::int64_t id) const {
    return base + (id * page_stride);
  }

  [[nodiscard]] TF_HOST_DEVICE std::int64_t run_offset(std::uint32_t run) const {
    std::int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int dim = 0; dim + 1 < dims; ++dim) {
      offset += (run % extents[dim]) * strides[dim];
      run /= extents[dim];
    }
    return dims == 0 ? 0 : offset + (run * strides[dims - 1]);
  }

  [[nodiscard]] TF_HOST_DEVICE std::uint32_t segments() const {
    return (chunk_bytes + record::kSegmentBytes - 1) / record::kSegmentBytes;
  }

  [[nodiscard]] TF_HOST_DEVICE std::uint32_t segment_bytes(std::uint32_t segment) const {
    const std::uint32_t rest = chunk_bytes - (segment * record::kSegmentBytes);
    return rest < record::kSegmentBytes ? rest : record::kSegmentBytes;
  }
};

}  // namespace tokenferry::kv
