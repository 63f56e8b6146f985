// Compiled once for each instruction set. Where that set is not the baseline, nothing here may
// instantiate or call an inline function of another file: the linker could pick this copy of it for
// a processor that lacks the instructions.
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/floats.hpp"
#include "device/cpu/vectors.hpp"

namespace tokenferry::device {
namespace {

constexpr std::int64_t kLine = 64;
constexpr std::int64_t kVector = TF_VECTOR_BYTES;
constexpr int kLineVectors = kLine / kVector;

using Words = std::uint32_t __attribute__((vector_size(kVector)));
using Floats = float __attribute__((vector_size(kVector)));

Words load(const std::byte* from) {
  Words words;
  std::memcpy(&words, from, kVector);
  return words;
}

template <Stores kStores>
void store(std::byte* to, Words words) {
#ifdef __x86_64__
  if constexpr (kStores == Stores::streaming) {
#if TF_VECTOR_BYTES == 64
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), reinterpret_cast<__m512i>(words));
#elif TF_VECTOR_BYTES == 32
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), reinterpret_cast<__m256i>(words));
#else
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), reinterpret_cast<__m128i>(words));
#endif
    return;
  }
#endif
  std::memcpy(to, &words, kVector);
}

void fence() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

std::int64_t past_line(const std::byte* address) {
  return reinterpret_cast<std::intptr_t>(address) % kLine;
}

void copy(const std::byte* from, std::byte* const* to, int count, std::int64_t bytes,
          Stores stores) {
  // A streamed line that is written in parts costs more than a cached one.
  const bool stream = stores == Stores::streaming && bytes >= 2 * kLine;
  for (int i = 0; i < count; ++i) {
    std::int64_t at = 0;
    if (stream) {
      at = (kLine - past_line(to[i])) % kLine;
      if (at > 0) std::memcpy(to[i], from, at);
      for (std::byte* target = to[i]; at + kLine <= bytes; at += kLine) {
        for (int v = 0; v < kLineVectors; ++v) {
          store<Stores::streaming>(target + at + (v * kVector), load(from + at + (v * kVector)));
        }
      }
    }
    if (at < bytes) std::memcpy(to[i] + at, from + at, bytes - at);
  }
}

// A format turns one vector of elements into kParts vectors of floats, in any order that its
// `pack` undoes.
struct Float32Format {
  static constexpr int kParts = 1;
  static void unpack(Words words, Floats* parts) { parts[0] = reinterpret_cast<Floats>(words); }
  static Words pack(const Floats* parts) { return reinterpret_cast<Words>(parts[0]); }
};

// Even and odd elements part with a shift and a mask, so no lanes move.
struct BFloat16Format {
  static constexpr int kParts = 2;
  static void unpack(Words words, Floats* parts) {
    parts[0] = reinterpret_cast<Floats>(words << 16U);
    parts[1] = reinterpret_cast<Floats>(words & 0xffff0000U);
  }
  static Words rounded(Floats values) {
    const auto bits = reinterpret_cast<Words>(values);
    const Words nan = Words{} + 0x7fff0000U;
    return values == values ? bits + 0x7fffU + ((bits >> 16U) & 1U) : nan;  // NOLINT(*-redundant-*)
  }
  static Words pack(const Floats* parts) {
    return (rounded(parts[0]) >> 16U) | (rounded(parts[1]) & 0xffff0000U);
  }
};

struct Float16Format {
  static constexpr int kParts = 2;
#if TF_VECTOR_BYTES == 64
  using Halves = __m256i;
  // The masked forms, since GCC 12 warns of the undefined source in the plain ones.
  static Floats up(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, halves); }
  static Halves down(Floats values) {
    return _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
  }
#elif TF_VECTOR_BYTES == 32
  using Halves = __m128i;
  static Floats up(Halves halves) { return _mm256_cvtph_ps(halves); }
  static Halves down(Floats values) { return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
#else
  using Halves = std::uint16_t __attribute__((vector_size(kVector / 2)));
  static Floats up(Halves halves) {
    Floats values{};
    for (int i = 0; i < kVector / 4; ++i) values[i] = widen(Float16{halves[i]});
    return values;
  }
  static Halves down(Floats values) {
    Halves halves{};
    for (int i = 0; i < kVector / 4; ++i) halves[i] = narrow<Float16>(values[i]).bits;
    return halves;
  }
#endif
  static void unpack(Words words, Floats* parts) {
    Halves halves[2];
    std::memcpy(halves, &words, kVector);
    parts[0] = up(halves[0]);
    parts[1] = up(halves[1]);
  }
  static Words pack(const Floats* parts) {
    const Halves halves[2] = {down(parts[0]), down(parts[1])};
    return load(reinterpret_cast<const std::byte*>(halves));
  }
};

/// The running sums of one cache line.
template <class Format>
class LineSum {
 public:
  void add(const std::byte* line, float weight) {
    for (int v = 0; v < kLineVectors; ++v) {
      Floats parts[Format::kParts];
      Format::unpack(load(line + (v * kVector)), parts);
      for (int p = 0; p < Format::kParts; ++p) sums_[v][p] += weight * parts[p];
    }
  }

  template <Stores kStores>
  void write(std::byte* line) const {
    for (int v = 0; v < kLineVectors; ++v) {
      store<kStores>(line + (v * kVector), Format::pack(sums_[v]));
    }
  }

 private:
  Floats sums_[kLineVectors][Format::kParts] = {};
};

template <class Format, Stores kStores>
void sum_lines(RowTerms terms, std::byte* to, std::int64_t bytes) {
  std::int64_t at = 0;
  for (; at + kLine <= bytes; at += kLine) {
    LineSum<Format> line;
    for (int i = 0; i < terms.count; ++i) line.add(terms.rows[i] + at, terms.weights[i]);
    line.template write<kStores>(to + at);
  }
  if (at == bytes) return;
  // The last, partial line goes through a whole one, so that it gets the same arithmetic.
  LineSum<Format> line;
  std::byte padded[kLine] = {};
  for (int i = 0; i < terms.count; ++i) {
    std::memcpy(padded, terms.rows[i] + at, bytes - at);
    line.add(padded, terms.weights[i]);
  }
  line.template write<Stores::cached>(padded);
  std::memcpy(to + at, padded, bytes - at);
}

template <class Format>
void sum_as(const RowTerms& terms, std::byte* to, std::int64_t bytes, Stores stores) {
  if (stores == Stores::streaming && past_line(to) == 0) {
    sum_lines<Format, Stores::streaming>(terms, to, bytes);
  } else {
    sum_lines<Format, Stores::cached>(terms, to, bytes);
  }
}

void sum(DType dtype, const RowTerms& terms, std::byte* to, std::int64_t bytes, Stores stores) {
  if (dtype.code == kBFloat16.code) {
    sum_as<BFloat16Format>(terms, to, bytes, stores);
  } else if (dtype.bits == kFloat16.bits) {
    sum_as<Float16Format>(terms, to, bytes, stores);
  } else {
    sum_as<Float32Format>(terms, to, bytes, stores);
  }
}

}  // namespace

Vectors TF_VECTOR_FUNCTION() { return {TF_VECTOR_NAME, copy, sum, fence}; }

}  // namespace tokenferry::device
