#include "kv/client/layout.hpp"

#include <algorithm>
#include <limits>

#include "core/check.hpp"
#include "core/tensor_text.hpp"

namespace tokenferry::kv {
namespace {

constexpr std::int64_t kLargestRecord = std::int64_t{1} << 30;

void check_tensor(const char* operation, std::size_t layer, const TensorView& tensor,
                  Device device) {
  const auto fail = [&](const auto&... parts) {
    refuse(operation, "pages[", layer, "] must ", parts...);
  };
  if (tensor.dims < 1 || tensor.dims > TensorView::kMaxDims) {
    fail("have 1 to ", TensorView::kMaxDims, " dimensions, got ", tensor.dims);
  }
  if (tensor.dtype.bits == 0 || tensor.dtype.bits % 8 != 0) {
    fail("have elements of whole bytes, got ", to_string(tensor.dtype));
  }
  if (tensor.device != device) {
    fail("be on ", to_string(device), " as the first layer is, got ", to_string(tensor.device),
         "; use one store for each device");
  }
  std::int64_t page_bytes = tensor.dtype.bytes();
  for (int dim = 0; dim < tensor.dims; ++dim) {
    if (tensor.shape[dim] < 1) fail("not be empty, got shape ", shape_text(tensor));
    if (tensor.shape[dim] > 1 && tensor.strides[dim] == 0) {
      fail("not overlap itself, but dimension ", dim, " has stride 0");
    }
    if (dim == 0) continue;
    if (tensor.shape[dim] > kLargestRecord / page_bytes) {
      fail("have pages of at most 1 GiB, got shape ", shape_text(tensor));
    }
    page_bytes *= tensor.shape[dim];
  }
  if (tensor.data == nullptr) fail("have data");
}

/// Merges dimensions that follow each other in memory, so that runs are as long as can be.
PageView view_pages(const TensorView& tensor) {
  const std::int64_t element = tensor.dtype.bytes();
  PageView view{.base = static_cast<std::byte*>(tensor.data),
                .page_stride = tensor.strides[0] * element,
                .page_bytes = element,
                .run_bytes = element};
  for (int dim = tensor.dims - 1; dim > 0; --dim) {
    const auto extent = static_cast<std::uint32_t>(tensor.shape[dim]);
    const std::int64_t stride = tensor.strides[dim] * element;
    const int last = view.dims - 1;
    view.page_bytes *= extent;
    if (extent == 1) continue;
    if (last < 0 && stride == view.run_bytes) {
      view.run_bytes *= extent;
    } else if (last >= 0 && stride == view.strides[last] * view.extents[last]) {
      view.extents[last] *= extent;
    } else {
      view.extents[view.dims] = extent;
      view.strides[view.dims++] = stride;
    }
  }
  view.address_bits = reinterpret_cast<std::uintptr_t>(view.base) | view.page_stride;
  for (const std::int64_t stride : view.strides) view.address_bits |= stride;
  return view;
}

}  // namespace

Layout::Layout(const char* operation, const Pages& pages, std::int64_t chunk_pages, bool pack,
               std::span<const std::int64_t> numbers)
    : chunk_pages(chunk_pages), page_count(std::numeric_limits<std::int32_t>::max()) {
  if (pages.empty()) refuse(operation, "pages must have at least one layer");
  while (layers.size() < (numbers.empty() ? pages.size() : numbers.size())) {
    const std::size_t number = numbers.empty() ? layers.size() : numbers[layers.size()];
    const auto& tensors = pages[number];
    if (tensors.empty()) refuse(operation, "pages[", number, "] must have at least one tensor");
    if (layers.empty()) device = tensors.front().device;
    Layer layer;
    for (const auto& tensor : tensors) {
      check_tensor(operation, number, tensor, device);
      PageView& view = layer.parts.emplace_back(view_pages(tensor));
      layer.raw_bytes += chunk_pages * view.page_bytes;
      if (layer.raw_bytes > kLargestRecord) {
        refuse(operation, "one layer of a chunk must be at most 1 GiB, got ", layer.raw_bytes,
               " bytes in layer ", number);
      }
      view.chunk_bytes = static_cast<std::uint32_t>(chunk_pages * view.page_bytes);
      view.first_segment = layer.segments;
      view.packed = pack && tensor.dtype == kBFloat16;
      layer.segments += view.segments();
      layer.largest_record += record::whole_units(view.chunk_bytes);
      smallest_chunk += view.packed ? std::int64_t{view.chunk_bytes} * 11 / 16 : view.chunk_bytes;
      layer.signature += concat(layer.signature.empty() ? "" : " and ", to_string(tensor.dtype),
                                " ", shape_text(tensor, 1));
      page_count = std::min(page_count, tensor.shape[0]);
    }
    layer.largest_record += record::entry_at(layer.segments);
    smallest_chunk += record::entry_at(layer.segments);
    chunk_raw_bytes += layer.raw_bytes;
    largest_record = std::max(largest_record, layer.largest_record);
    largest_chunk += layer.largest_record;
    layers.push_back(std::move(layer));
  }
}

void Layout::append(const Layout& other) {
  layers.insert(layers.end(), other.layers.begin(), other.layers.end());
  chunk_pages = std::max(chunk_pages, other.chunk_pages);
  largest_record = std::max(largest_record, other.largest_record);
  chunk_raw_bytes = std::max(chunk_raw_bytes, other.chunk_raw_bytes);
  largest_chunk = std::max(largest_chunk, other.largest_chunk);
  smallest_chunk = std::min(smallest_chunk, other.smallest_chunk);
}

ChunkFormat Layout::format(bool sealed) const {
  ChunkFormat format{{}, smallest_chunk, largest_chunk, sealed, chunk_raw_bytes};
  for (const Layer& layer : layers)
    format.records.push_back({record::entry_at(layer.segments), layer.largest_record});
  return format;
}

void Layout::check_matches(const char* operation, const Layout& other) const {
  if (other.device != device) {
    refuse(operation, "pages must be on ", to_string(device), ", got ", to_string(other.device));
  }
  if (other.layers.size() != layers.size()) {
    refuse(operation, "pages must have ", layers.size(), " layers, got ", other.layers.size());
  }
  for (std::size_t i = 0; i < layers.size(); ++i) {
    if (other.layers[i].signature != layers[i].signature) {
      refuse(operation, "a page of layer ", i, " must be ", layers[i].signature, ", got ",
             other.layers[i].signature);
    }
  }
}

}  // namespace tokenferry::kv
