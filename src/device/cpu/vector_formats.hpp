#pragma once

#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/floats.hpp"
#include "device/cpu/vectors.hpp"

// Vectors of one instruction set, and the element types in them. Only vector_loops.cpp includes
// this, and each of its builds needs a copy of its own.
namespace tokenferry::device {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

constexpr std::int64_t kLine = 64;
constexpr std::int64_t kVector = TF_VECTOR_BYTES;
constexpr int kLineVectors = kLine / kVector;
constexpr std::int64_t kAhead = 1024;  // How far ahead of its use a line is fetched.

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

void store_low_bytes(std::byte* to, Words words) {
  using Bytes = std::uint8_t __attribute__((vector_size(kVector / 4)));
  const auto bytes = __builtin_convertvector(words, Bytes);
  std::memcpy(to, &bytes, sizeof bytes);
}

// A format turns one vector of elements into kParts vectors of floats, in any order that its
// `pack` and `store_bytes` undo.
struct Float32Format {
  static constexpr int kParts = 1;
  static void unpack(Words words, Floats* parts) { parts[0] = reinterpret_cast<Floats>(words); }
  static Words pack(const Floats* parts) { return reinterpret_cast<Words>(parts[0]); }
  static void store_bytes(std::byte* to, const Words* parts) { store_low_bytes(to, parts[0]); }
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
  static void store_bytes(std::byte* to, const Words* parts) {
    using Pairs = std::uint16_t __attribute__((vector_size(kVector / 2)));
    const auto pairs = __builtin_convertvector(parts[0] | (parts[1] << 8U), Pairs);
    std::memcpy(to, &pairs, sizeof pairs);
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
  static void store_bytes(std::byte* to, const Words* parts) {
    store_low_bytes(to, parts[0]);
    store_low_bytes(to + (kVector / 4), parts[1]);
  }
};

template <class Call>
auto with_format(DType dtype, const Call& call) {
  if (dtype.code == kBFloat16.code) return call(BFloat16Format());
  return dtype.bits == kFloat16.bits ? call(Float16Format()) : call(Float32Format());
}

}  // namespace
}  // namespace tokenferry::device
