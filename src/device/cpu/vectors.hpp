#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tokenferry/tensor.hpp"

namespace tokenferry::device {

/// Streaming stores skip the read that a cached store needs first, which nearly doubles their rate,
/// but leave the result out of the cache. They need `Vectors::fence` before another thread reads.
enum class Stores : std::uint8_t { cached, streaming };

constexpr Stores stores_for(std::int64_t output_bytes) {
  return output_bytes >= (std::int64_t{4} << 20) ? Stores::streaming : Stores::cached;
}

/// One row's sum: `rows[i]` has the weight `weights[i]`.
struct RowTerms {
  const std::byte* const* rows;
  const float* weights;
  int count;
};

/// The CPU's inner loops, for one instruction set. All sets give the same numbers.
struct Vectors {
  const char* name;
  /// Copies `from` to each of `count` places, reading it once.
  void (*copy)(const std::byte* from, std::byte* const* to, int count, std::int64_t bytes, Stores);
  /// Adds in FP32, in order, and rounds once.
  void (*sum)(DType, const RowTerms& terms, std::byte* to, std::int64_t bytes, Stores);
  void (*fence)();
};

/// The sets that this processor runs, best first.
const std::vector<Vectors>& supported_vectors();

// The same source, vector_loops.cpp, compiled once for each set.
Vectors portable_vectors();
Vectors avx2_vectors();
Vectors avx512_vectors();

}  // namespace tokenferry::device
