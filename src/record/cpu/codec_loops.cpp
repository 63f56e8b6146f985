// Compiled once for each instruction set, under the same rule as device/cpu/vector_loops.cpp: it
// calls no inline function of another file.
#include "record/cpu/codec_loops.hpp"

#include <cstring>

#if TF_VECTOR_BYTES > 16
#include <immintrin.h>
#endif

#include "record/codec.hpp"

namespace tokenferry::record {
namespace {

using device::Stores;

constexpr std::uint32_t kLanes = TF_VECTOR_BYTES;
constexpr std::uint32_t kBlockBytes = 2 * kBlockValues;
constexpr std::uint32_t kAhead = 2048;  // How far ahead of its use a line is fetched.

using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
using Pairs = std::uint16_t __attribute__((vector_size(kLanes)));
using Words = std::uint64_t __attribute__((vector_size(kLanes)));

template <class Value>
Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

/// The low and the high bytes of kLanes values.
struct Halves {
  Bytes low;
  Bytes high;
};

// What each set does in its own way:
//   deinterleave, interleave  read and write kLanes values
//   top_bits                  gathers a bit from each lane
//   compress                  lists the chosen bytes of a block, may write a block, and counts them
//   decode                    gives the exponents of kLanes codes, and counts the escapes it takes
#if TF_VECTOR_BYTES == 64

__m512i native(Bytes bytes) { return reinterpret_cast<__m512i>(bytes); }
Bytes bytes_of(__m512i vector) { return reinterpret_cast<Bytes>(vector); }

constexpr Words kLaneNumbers = {0x0706050403020100, 0x0f0e0d0c0b0a0908, 0x1716151413121110,
                                0x1f1e1d1c1b1a1918, 0x2726252423222120, 0x2f2e2d2c2b2a2928,
                                0x3736353433323130, 0x3f3e3d3c3b3a3938};

/// Lanes of `first` count from 0, and those of `second` from 64.
Bytes pick(Bytes first, Bytes second, Bytes lanes) {
  return bytes_of(_mm512_permutex2var_epi8(native(first), native(lanes), native(second)));
}

Halves deinterleave(const std::byte* from) {
  const Bytes even = reinterpret_cast<Bytes>(kLaneNumbers) << 1;
  const auto first = load<Bytes>(from);
  const auto second = load<Bytes>(from + kLanes);
  return {pick(first, second, even), pick(first, second, even + 1)};
}

template <Stores kStores>
void interleave(Halves halves, std::byte* to) {
  const auto numbers = reinterpret_cast<Bytes>(kLaneNumbers);
  Bytes lanes = (numbers >> 1) | ((numbers & 1) << 6);
  for (int part = 0; part < 2; ++part, to += kLanes, lanes += 32) {
    const Bytes values = pick(halves.low, halves.high, lanes);
    if constexpr (kStores == Stores::streaming) {
      _mm512_stream_si512(reinterpret_cast<__m512i*>(to), native(values));
    } else {
      std::memcpy(to, &values, kLanes);
    }
  }
}

std::uint64_t top_bits(Bytes bytes) { return _mm512_movepi8_mask(native(bytes)); }

std::uint32_t compress(const std::uint8_t* block, std::uint64_t chosen, std::uint8_t* to) {
  const __m512i listed = _mm512_maskz_compress_epi8(chosen, native(load<Bytes>(block)));
  std::memcpy(to, &listed, kLanes);
  return __builtin_popcountll(chosen);
}

Bytes decode(const std::uint8_t* codes, std::size_t plane_bytes, std::uint8_t base,
             const std::uint8_t* escapes, std::uint32_t& taken) {
  __m512i exponents = native(Bytes{} + base);
  std::uint64_t escaped = ~std::uint64_t{0};
  for (std::uint32_t plane = 0; plane < 3; ++plane) {
    const auto bits = load<std::uint64_t>(codes + (plane * plane_bytes));
    const auto weight = static_cast<std::uint8_t>(1U << plane);
    exponents = _mm512_mask_add_epi8(exponents, bits, exponents, native(Bytes{} + weight));
    escaped &= bits;
  }
  const __m512i listed = native(load<Bytes>(escapes + taken));
  taken += __builtin_popcountll(escaped);
  return bytes_of(_mm512_mask_expand_epi8(exponents, escaped, listed));
}

#elif TF_VECTOR_BYTES == 32

__m256i native(Bytes bytes) { return reinterpret_cast<__m256i>(bytes); }
Bytes bytes_of(__m256i vector) { return reinterpret_cast<Bytes>(vector); }

/// Within each half of 16 lanes. A negative lane number gives 0.
Bytes pick(Bytes bytes, Words lanes) {
  return bytes_of(_mm256_shuffle_epi8(native(bytes), reinterpret_cast<__m256i>(lanes)));
}

/// Packing and unpacking work within halves, which this makes up for.
__m256i swap_middle_quarters(__m256i vector) { return _mm256_permute4x64_epi64(vector, 0xd8); }

Halves deinterleave(const std::byte* from) {
  constexpr std::uint64_t kEven = 0x0e0c0a0806040200;
  constexpr std::uint64_t kOdd = 0x0f0d0b0907050301;
  constexpr Words kLanesApart = {kEven, kOdd, kEven, kOdd};
  const __m256i first = native(pick(load<Bytes>(from), kLanesApart));
  const __m256i second = native(pick(load<Bytes>(from + kLanes), kLanesApart));
  return {bytes_of(swap_middle_quarters(_mm256_unpacklo_epi64(first, second))),
          bytes_of(swap_middle_quarters(_mm256_unpackhi_epi64(first, second)))};
}

template <Stores kStores>
void interleave(Halves halves, std::byte* to) {
  const __m256i low = swap_middle_quarters(native(halves.low));
  const __m256i high = swap_middle_quarters(native(halves.high));
  auto* vectors = reinterpret_cast<__m256i*>(to);
  if constexpr (kStores == Stores::streaming) {
    _mm256_stream_si256(vectors, _mm256_unpacklo_epi8(low, high));
    _mm256_stream_si256(vectors + 1, _mm256_unpackhi_epi8(low, high));
  } else {
    _mm256_storeu_si256(vectors, _mm256_unpacklo_epi8(low, high));
    _mm256_storeu_si256(vectors + 1, _mm256_unpackhi_epi8(low, high));
  }
}

std::uint64_t top_bits(Bytes bytes) {
  return static_cast<std::uint32_t>(_mm256_movemask_epi8(native(bytes)));
}

/// For each byte, the numbers of its set bits.
constexpr struct SetBits {
  std::uint64_t of[256] = {};

  constexpr SetBits() {
    for (unsigned byte = 0; byte < 256; ++byte) {
      for (unsigned bit = 8; bit-- > 0;) {
        if (((byte >> bit) & 1U) != 0) of[byte] = (of[byte] << 8U) | bit;
      }
    }
  }
} kSetBits;

std::uint32_t compress(const std::uint8_t* block, std::uint64_t chosen, std::uint8_t* to) {
  std::size_t count = 0;
  for (int first = 0; first < 64; first += 8) {
    const std::uint64_t eight = (chosen >> first) & 255U;
    _mm_storeu_si64(to + count, _mm_shuffle_epi8(_mm_loadu_si64(block + first),
                                                 _mm_loadu_si64(&kSetBits.of[eight])));
    count += __builtin_popcountll(eight);
  }
  return count;
}

Bytes decode(const std::uint8_t* codes, std::size_t plane_bytes, std::uint8_t base,
             const std::uint8_t* escapes, std::uint32_t& taken) {
  constexpr std::uint64_t kEach = 0x0101010101010101;
  const auto own_bit = reinterpret_cast<Bytes>(Words{} + 0x8040201008040201);
  Bytes negated{};  // A comparison gives -1.
  for (std::uint32_t plane = 3; plane-- > 0;) {
    const Bytes bits = bytes_of(_mm256_set1_epi32(load<int>(codes + (plane * plane_bytes))));
    negated += negated + ((pick(bits, Words{0, kEach, 2 * kEach, 3 * kEach}) & own_bit) == own_bit);
  }
  const Bytes escaped = negated == static_cast<std::uint8_t>(-kEscape);
  // A lane's place in the list is the number of escapes before it in its half.
  Bytes places = bytes_of(_mm256_mullo_epi32(native(escaped & 1), _mm256_set1_epi32(0x01010101)));
  constexpr Words kFourth = {0x03030303ffffffff, 0x0b0b0b0bffffffff, 0x03030303ffffffff,
                             0x0b0b0b0bffffffff};
  places += pick(places, kFourth);
  places += pick(places, Words{~0ULL, 7 * kEach, ~0ULL, 7 * kEach}) + escaped;
  const std::uint64_t mask = top_bits(escaped);
  const std::uint8_t* first = escapes + taken;
  const Bytes listed = bytes_of(_mm256_set_m128i(
      load<__m128i>(first + __builtin_popcountll(mask & 0xffffU)), load<__m128i>(first)));
  taken += __builtin_popcountll(mask);
  return bytes_of(_mm256_blendv_epi8(native(base - negated),
                                     native(pick(listed, reinterpret_cast<Words>(places))),
                                     native(escaped)));
}

#else

Halves deinterleave(const std::byte* from) {
  const auto a = load<Bytes>(from);
  const auto b = load<Bytes>(from + kLanes);
  return {__builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30),
          __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31)};
}

template <Stores>
void interleave(Halves halves, std::byte* to) {
  const auto [a, b] = halves;
  const Bytes first =
      __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const Bytes second =
      __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
  std::memcpy(to, &first, kLanes);
  std::memcpy(to + kLanes, &second, kLanes);
}

std::uint64_t top_bits(Bytes bytes) {
  const auto bits = reinterpret_cast<Words>(bytes & 0x80);
  constexpr std::uint64_t kGather = 0x0002040810204081;  // A product has all eight in its top byte.
  return (bits[0] * kGather >> 56U) | (bits[1] * kGather >> 56U << 8U);
}

std::uint32_t compress(const std::uint8_t* block, std::uint64_t chosen, std::uint8_t* to) {
  std::uint32_t count = 0;
  for (; chosen != 0; chosen &= chosen - 1) to[count++] = block[__builtin_ctzll(chosen)];
  return count;
}

#endif

/// Shifts whole pairs, since x86 shifts no bytes. The caller masks what crosses between the two.
Bytes shifted_left(Bytes bytes, int bits) {
  return reinterpret_cast<Bytes>(reinterpret_cast<Pairs>(bytes) << bits);
}

Bytes smaller(Bytes a, Bytes b) { return a < b ? a : b; }

/// An exponent below the base wraps round to a large code.
Bytes codes_of(Bytes exponents, std::uint8_t base) {
  return smaller(exponents - base, Bytes{} + std::uint8_t{kEscape});
}

template <bool kSamples>
void split_blocks(const Split& task, Sampling sampling) {
  const auto [from, values, exponents, mantissas, next] = task;
  const std::size_t bytes = std::size_t{2} * values;
  const std::size_t ahead = bytes < kAhead ? bytes : kAhead;
  for (std::size_t at = 0; at < bytes; at += kBlockBytes) {
    if (at + ahead < bytes || next != nullptr) {
      const std::byte* coming =
          at + ahead < bytes ? from + at + ahead : next + (at + ahead - bytes);
      __builtin_prefetch(coming);
      __builtin_prefetch(coming + (kBlockBytes / 2));
    }
    for (std::size_t lane = 0; lane < kBlockValues; lane += kLanes) {
      const auto [low, high] = deinterleave(from + at + (2 * lane));
      const Bytes exponent = (high + high) - (low > 0x7f);
      const Bytes mantissa = (high & 0x80) | (low & 0x7f);
      std::memcpy(exponents + (at / 2) + lane, &exponent, kLanes);
      if (!kSamples) std::memcpy(mantissas + (at / 2) + lane, &mantissa, kLanes);
    }
    for (int i = 0; kSamples && i < 8; ++i)
      ++sampling.counts[i][exponents[(at / 2) + *sampling.places++]];
  }
}

void split(const Split& task) { split_blocks<false>(task, {}); }

ExponentRange survey(const std::uint8_t* exponents, std::uint32_t values, std::uint8_t base) {
  constexpr std::uint32_t kMostInLane = 255;
  Bytes lowest = ~Bytes{};
  Bytes highest{};
  ExponentRange range{0, 255, 0};
  for (std::uint32_t at = 0; at < values;) {
    Bytes counts{};
    const std::uint32_t end =
        values - at < kMostInLane * kLanes ? values : at + (kMostInLane * kLanes);
    for (; at < end; at += kLanes) {
      const auto lanes = load<Bytes>(exponents + at);
      counts -= codes_of(lanes, base) == kEscape;
      lowest = smaller(lowest, lanes);
      highest = highest > lanes ? highest : lanes;
    }
    for (std::uint32_t lane = 0; lane < kLanes; ++lane) range.escapes += counts[lane];
  }
  for (std::uint32_t lane = 0; lane < kLanes; ++lane) {
    range.lowest = range.lowest < lowest[lane] ? range.lowest : lowest[lane];
    range.highest = range.highest > highest[lane] ? range.highest : highest[lane];
  }
  return range;
}

std::uint32_t encode(const std::uint8_t* exponents, std::uint32_t values, std::uint8_t base,
                     std::uint8_t* planes, std::uint8_t* escapes) {
  std::uint32_t count = 0;
  for (std::size_t first = 0; first < values; first += kBlockValues) {
    const std::uint8_t* block = exponents + first;
    std::uint64_t bits[3] = {};
    for (std::uint32_t lane = 0; lane < kBlockValues; lane += kLanes) {
      const Bytes codes = codes_of(load<Bytes>(block + lane), base);
      for (int plane = 0; plane < 3; ++plane)
        bits[plane] |= top_bits(shifted_left(codes, 7 - plane)) << lane;
    }
    for (std::size_t plane = 0; plane < 3; ++plane)
      std::memcpy(planes + (plane * (values / 8)) + (first / 8), &bits[plane], sizeof bits[plane]);
    count += compress(block, bits[0] & bits[1] & bits[2], escapes + count);
  }
  return count;
}

/// The exponents of the block at `codes`, whose escapes start at `escapes`. Returns their number.
std::uint32_t decode_block(const std::uint8_t* codes, std::size_t plane_bytes, std::uint8_t base,
                           const std::uint8_t* escapes, Bytes* exponents) {
  std::uint32_t taken = 0;
#if TF_VECTOR_BYTES > 16
  for (std::uint32_t lane = 0; lane < kBlockValues; lane += kLanes)
    *exponents++ = decode(codes + (lane / 8), plane_bytes, base, escapes, taken);
#else
  // Without a portable way to pick lanes by number, the escapes go in one by one.
  const auto own_bit = reinterpret_cast<Bytes>(Words{} + 0x8040201008040201);
  Bytes negated[4] = {};
  std::uint64_t escaped = ~std::uint64_t{0};
  for (std::uint32_t plane = 3; plane-- > 0;) {
    const auto word = load<std::uint64_t>(codes + (plane * plane_bytes));
    escaped &= word;
    // Each step doubles every byte, until each of the eight fills half a vector.
    Halves doubled{reinterpret_cast<Bytes>(Words{word, 0}), {}};
    const auto twice = [](Bytes bytes) {
      Halves both{};
      interleave<Stores::cached>({bytes, bytes}, reinterpret_cast<std::byte*>(&both));
      return both;
    };
    doubled = twice(twice(doubled.low).low);
    const Halves first = twice(doubled.low);
    const Halves second = twice(doubled.high);
    const Bytes bits[4] = {first.low, first.high, second.low, second.high};
    for (int i = 0; i < 4; ++i) negated[i] += negated[i] + ((bits[i] & own_bit) == own_bit);
  }
  for (int i = 0; i < 4; ++i) exponents[i] = base - negated[i];
  auto* lanes = reinterpret_cast<std::uint8_t*>(exponents);
  for (; escaped != 0; escaped &= escaped - 1) lanes[__builtin_ctzll(escaped)] = escapes[taken++];
#endif
  return taken;
}

template <Stores kStores>
void unpack_blocks(Unpacking& state, std::byte* to, std::uint32_t values) {
  const Unpacking at = state;
  const std::size_t plane_bytes = at.values / 8;
  const std::uint8_t* mantissas = at.body + (3 * plane_bytes);
  std::uint32_t escape = at.next_escape;
  for (std::size_t first = at.next_value; first < at.next_value + values; first += kBlockValues) {
    __builtin_prefetch(at.next + (first * 3 / 2), 0, 2);
    __builtin_prefetch(at.next + (first * 3 / 2) + 64, 0, 2);
    Bytes exponents[kBlockValues / kLanes];
    escape +=
        decode_block(at.body + (first / 8), plane_bytes, at.base, at.escapes + escape, exponents);
    escape = escape < at.escape_count ? escape : at.escape_count;
    for (std::size_t lane = 0; lane < kBlockValues; lane += kLanes, to += 2 * kLanes) {
      const Bytes exponent = exponents[lane / kLanes];
      const auto mantissa = load<Bytes>(mantissas + first + lane);
      const Bytes top = mantissa & 0x80;
      interleave<kStores>(
          {(shifted_left(exponent, 7) & 0x80) | (mantissa ^ top), top | (exponent >> 1)}, to);
    }
  }
  state.next_value += values;
  state.next_escape = escape;
}

void unpack(Unpacking& state, std::byte* to, std::uint32_t values, Stores stores) {
  if (stores == Stores::streaming && reinterpret_cast<std::uintptr_t>(to) % 64 == 0) {
    unpack_blocks<Stores::streaming>(state, to, values);
  } else {
    unpack_blocks<Stores::cached>(state, to, values);
  }
}

}  // namespace

CodecLoops TF_VECTOR_FUNCTION() {
  return {TF_VECTOR_NAME, split, split_blocks<true>, survey, encode, unpack};
}

}  // namespace tokenferry::record
