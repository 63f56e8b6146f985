#include "record/cpu/packing.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace tokenferry::record {
namespace {

template <class Word>
[[gnu::always_inline]] inline Word read(const std::uint8_t* from) {
  Word word;
  std::memcpy(&word, from, sizeof word);
  return word;
}

/// Room for a position for each value, and for what `find_escapes` writes past the last.
using Positions = std::array<std::uint16_t, (kSegmentBytes / 2) + 8>;

/// Returns their number. A loop for each escape would mispredict its end in every word, so this
/// writes eight positions at a time and keeps those that are real.
[[gnu::always_inline]] inline std::uint32_t find_escapes(const std::uint8_t* body, Packed packed,
                                                         Positions& positions) {
  std::uint32_t count = 0;
  for (std::uint32_t first = 0; first < packed.values; first += 64) {
    std::uint64_t escapes = ~std::uint64_t{0};
    for (std::uint32_t plane = 0; plane < 3; ++plane) {
      escapes &= read<std::uint64_t>(body + packed.plane_at(plane) + (first / 8));
    }
    std::uint16_t* next = &positions[count];
    count += std::popcount(escapes);
    do {
      for (int i = 0; i < 8; ++i, escapes &= escapes - 1)
        *next++ = first + std::countr_zero(escapes);
    } while (escapes != 0);
  }
  return count;
}

[[gnu::always_inline]] inline void unpack_escapes(const std::uint8_t* body, Packed packed,
                                                  std::uint16_t* values) {
  Positions positions;
  const std::uint32_t count = find_escapes(body, packed, positions);
  const auto set = [&](std::uint32_t index, std::uint32_t exponent) {
    values[positions[index]] = (values[positions[index]] & 0x807fU) | (exponent << 7U);
  };
  std::uint32_t index = 0;
  if (packed.form.mode == Mode::nibble_escapes) {  // The usual case, from a table.
    std::array<std::uint8_t, 16> exponents{};
    for (std::uint32_t nibble = 0; nibble < 16; ++nibble)
      exponents[nibble] = packed.exponent_for(nibble);
    const std::uint8_t* list = body + packed.escapes_at();
    const std::uint32_t half = packed.escape_bytes();
    for (; index < std::min(count, half); ++index) set(index, exponents[list[index] & 15U]);
    for (; index < std::min(count, 2 * half); ++index)
      set(index, exponents[list[index - half] >> 4U]);
  }
  for (; index < count; ++index) set(index, packed.read_escape(body, index));
}

[[gnu::always_inline]] inline void unpack_values(const std::uint8_t* body, Packed packed,
                                                 std::uint16_t* values, const std::byte* next) {
  using Lanes = std::uint16_t __attribute__((vector_size(32)));
  using Bytes = std::uint8_t __attribute__((vector_size(16)));
  // A product with this moves bit i to the top of lane i.
  const Lanes to_top = {32768, 16384, 8192, 4096, 2048, 1024, 512, 256,
                        128,   64,    32,   16,   8,    4,    2,   1};
  for (std::uint32_t first = 0; first < packed.values; first += 16) {
    __builtin_prefetch(next + (first * 3 / 2), 0, 2);  // About a segment's worth in all.
    Lanes codes{};
    for (std::uint32_t plane = 3; plane-- > 0;) {
      codes += codes +
               ((to_top * read<std::uint16_t>(body + packed.plane_at(plane) + (first / 8))) >> 15);
    }
    const auto rest =
        __builtin_convertvector(read<Bytes>(body + packed.mantissas_at() + first), Lanes);
    const Lanes exponents = (codes + std::uint16_t{packed.form.base}) << 7;
    const Lanes whole = ((rest * 257) & 0x807f) | (exponents & 0x7f80);
    std::memcpy(values + first, &whole, sizeof whole);
  }
  unpack_escapes(body, packed, values);
}

#ifdef __x86_64__
[[gnu::target("avx2,bmi,popcnt")]] void unpack_avx2(const std::uint8_t* body, Packed packed,
                                                    std::uint16_t* values, const std::byte* next) {
  unpack_values(body, packed, values, next);
}
#endif

}  // namespace

Form measure(std::span<const std::uint16_t> values) {
  std::array<std::uint32_t, 256> histogram{};
  for (std::uint32_t group = 0; group < values.size() / 8; ++group) {
    ++histogram[exponent_of(values[(8 * group) + sampled(group)])];
  }
  // 16-bit and signed, which every vector set can compare.
  const auto base = static_cast<std::int16_t>(best_base(histogram.data()));
  const auto end = static_cast<std::int16_t>(base + kEscape);
  std::uint16_t escapes = 0;
  std::int16_t lowest = 255;
  std::int16_t highest = 0;
  for (const std::uint16_t value : values) {
    const auto exponent = static_cast<std::int16_t>(exponent_of(value));
    escapes += static_cast<int>(exponent < base) + static_cast<int>(exponent >= end);
    lowest = std::min(lowest, exponent);
    highest = std::max(highest, exponent);
  }
  return choose_form(values.size_bytes(),
                     {static_cast<std::uint32_t>(base), escapes, static_cast<std::uint32_t>(lowest),
                      static_cast<std::uint32_t>(highest)});
}

void pack(std::span<const std::uint16_t> values, Form form, std::uint8_t* body) {
  const Packed packed{static_cast<std::uint32_t>(values.size()), form};
  for (std::uint32_t first = 0; first < packed.values; first += 64) {
    std::array<std::uint8_t, 64> codes{};
    std::array<std::uint8_t, 64> rests{};
    const std::uint16_t* from = &values[first];
    for (int i = 0; i < 64; ++i) {
      // An exponent below the base wraps round to a large code.
      codes[i] = std::min<std::uint8_t>(exponent_of(from[i]) - form.base, kEscape);
      rests[i] = sign_and_mantissa(from[i]);
    }
    std::ranges::copy(rests, body + packed.mantissas_at() + first);
    for (std::uint32_t group = 0; group < 8; ++group) {
      const auto eight = read<std::uint64_t>(&codes[8 * group]);
      for (std::uint32_t plane = 0; plane < 3;
           ++plane) {  // The product gathers a bit of each byte.
        body[packed.plane_at(plane) + (first / 8) + group] =
            ((eight >> plane) & 0x0101010101010101U) * 0x0102040810204080U >> 56U;
      }
    }
  }
  std::fill_n(body + packed.escapes_at(), packed.escape_bytes(), 0);
  Positions positions;
  const std::uint32_t count = find_escapes(body, packed, positions);
  for (std::uint32_t index = 0; index < count; ++index)
    packed.write_escape(body, index, exponent_of(values[positions[index]]));
}

void unpack(const std::uint8_t* body, Form form, std::span<std::uint16_t> values,
            const std::byte* next) {
  const Packed packed{static_cast<std::uint32_t>(values.size()), form};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi")) {
    unpack_avx2(body, packed, values.data(), next);
    return;
  }
#endif
  unpack_values(body, packed, values.data(), next);
}

}  // namespace tokenferry::record
