#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/cpu/vectors.hpp"

namespace tokenferry::record {

/// The loops take a block of this many values at a time, and only whole blocks.
inline constexpr std::uint32_t kBlockValues = 64;

/// Consecutive BF16 values, and where their exponents and their other bits go, a byte each.
struct Split {
  const std::byte* from;
  std::uint32_t values;
  std::uint8_t* exponents;
  std::uint8_t* mantissas;
  const std::byte* next;  ///< What the next call will read, or null.
};

/// Eight values of each block go into a histogram of exponents. Each of the eight has counters of
/// its own, since an increment waits for the last one of the same counter.
struct Sampling {
  const std::uint8_t* places;  ///< Within their blocks.
  std::uint16_t (*counts)[256];
};

struct ExponentRange {
  std::uint32_t escapes;
  std::uint32_t lowest;
  std::uint32_t highest;
};

/// A packed body, and how far it has been unpacked.
struct Unpacking {
  const std::uint8_t* body;
  std::uint32_t values;
  std::uint8_t base;
  /// The escapes' exponents, and then a block of zeros. A body that asks for more gets those.
  const std::uint8_t* escapes;
  std::uint32_t escape_count;
  const std::byte* next;  ///< About a body's worth from here is fetched into the cache meanwhile.
  std::uint32_t next_value;
  std::uint32_t next_escape;
};

/// The codec's inner loops, for one instruction set. All sets give the same bytes.
struct CodecLoops {
  const char* name;
  void (*split)(const Split&);
  /// Leaves out the mantissas, and counts while it waits for memory.
  void (*sample)(const Split&, Sampling);
  ExponentRange (*survey)(const std::uint8_t* exponents, std::uint32_t values, std::uint8_t base);
  /// Writes the three planes, lists the escapes' exponents, and returns their number. The list
  /// needs room for a block more than `values`.
  std::uint32_t (*encode)(const std::uint8_t* exponents, std::uint32_t values, std::uint8_t base,
                          std::uint8_t* planes, std::uint8_t* escapes);
  /// Writes the next `values`.
  void (*unpack)(Unpacking&, std::byte* to, std::uint32_t values, device::Stores);
};

/// The sets that this processor runs, best first.
const std::vector<CodecLoops>& supported_codec_loops();

// The same source, codec_loops.cpp, compiled once for each set.
CodecLoops portable_codec_loops();
CodecLoops avx2_codec_loops();
CodecLoops avx512_codec_loops();

}  // namespace tokenferry::record
