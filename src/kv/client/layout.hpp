#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kv/cache/chunk.hpp"
#include "kv/client/page_view.hpp"
#include "tokenferry/kv_store.hpp"

namespace tokenferry::kv {

/// A record holds a chunk's pages of the first tensor, then those of the next.
struct Layer {
  std::vector<PageView> parts;
  std::int64_t raw_bytes = 0;
  std::uint32_t segments = 0;
  std::int64_t largest_record = 0;  ///< That of data that does not shrink.
  std::string signature;  ///< The types and logical page shapes; no strides and no device.
};

/// The caller's pages, checked and reduced to what a transfer needs.
struct Layout {
  /// Of the layers with these `numbers`, or else of all.
  Layout(const char* operation, const Pages& pages, std::int64_t chunk_pages, bool pack,
         std::span<const std::int64_t> numbers = {});

  /// Adds another's layers, for movers that must have room for either.
  void append(const Layout& other);

  /// Throws unless records of one layout fit the other, on the same device.
  void check_matches(const char* operation, const Layout& other) const;
  /// All that the cache is told of it.
  [[nodiscard]] ChunkFormat format(bool sealed) const;

  Device device;
  std::int64_t chunk_pages;
  std::int64_t page_count;  ///< The fewest of any tensor.
  std::vector<Layer> layers;
  std::int64_t largest_record = 0;
  std::int64_t chunk_raw_bytes = 0;
  std::int64_t largest_chunk = 0;  ///< Bounds on what a chunk's records take.
  std::int64_t smallest_chunk = 0;
};

}  // namespace tokenferry::kv
