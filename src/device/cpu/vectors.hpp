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

/// Copies `from` to each of `count` places, reading it once.
struct RowCopy {
  const std::byte* from;
  std::byte* const* to;
  int count;
  std::int64_t bytes;
  const std::byte* next;  ///< What the next copy will read, or null.
};

/// Adds `weights[i] * rows[i]` in FP32, in order, and rounds once.
struct RowSum {
  const std::byte* const* rows;
  const float* weights;
  int count;
  std::byte* to;
  std::int64_t bytes;
  const std::byte* const* next;  ///< What the next sum will read.
  int next_count;
};

/// Writes `weight * from` to `to`.
struct RowScale {
  const std::byte* from;
  float weight;
  std::byte* to;
  std::int64_t bytes;
  const std::byte* other;  ///< If not null, the result is its dot product with `from`.
  const std::byte* next;   ///< What the next call will read as `other`, or null.
};

/// Turns a row into FP8 values and a scale for each run of them, or into INT8 values and one scale.
struct RowQuantise {
  const std::byte* from;
  std::int64_t count;
  std::byte* values;
  float* scales;
  float (*scale_of)(std::uint32_t largest_magnitude);
};

/// The CPU's inner loops, for one instruction set. All sets give the same numbers, except in dot
/// products. Rows are short and scattered, so the loops fetch ahead by themselves, into the next
/// rows at the end of these.
struct Vectors {
  const char* name;
  void (*copy)(const RowCopy&, Stores);
  void (*sum)(DType, const RowSum&, Stores);
  float (*scale)(DType, const RowScale&, Stores);
  void (*quantise)(DType, const RowQuantise&);
  void (*quantise_to_int8)(DType, const RowQuantise&);
  void (*fence)();
};

/// The sets that this processor runs, best first.
const std::vector<Vectors>& supported_vectors();

// The same source, vector_loops.cpp, compiled once for each set.
Vectors portable_vectors();
Vectors avx2_vectors();
Vectors avx512_vectors();

}  // namespace tokenferry::device
