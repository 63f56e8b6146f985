#pragma once

#include <cstdint>

#include "record/format.hpp"

// The lossless codec for BF16: the decisions and the arithmetic that all devices share.
//
// Signs and mantissas are noise, and are kept as a byte a value. About 95% of exponents are one of
// seven neighbours, so each value gets a 3-bit code, in three bit planes; code 7 is an escape into
// a list of the others. A value's place in that list is a population count, so all decode at once.
namespace tokenferry::record {

inline constexpr std::uint32_t kEscape = 7;

/// Planes, and so everything after them, are then whole units.
TF_HOST_DEVICE constexpr bool packable(std::uint32_t raw_bytes) { return raw_bytes % 256 == 0; }

/// The parts of a packed segment.
struct Packed {
  std::uint32_t values;
  Form form;

  [[nodiscard]] TF_HOST_DEVICE std::uint32_t plane_at(std::uint32_t plane) const {
    return plane * (values / 8);
  }
  [[nodiscard]] TF_HOST_DEVICE std::uint32_t mantissas_at() const { return plane_at(3); }
  [[nodiscard]] TF_HOST_DEVICE std::uint32_t escapes_at() const { return mantissas_at() + values; }
  [[nodiscard]] TF_HOST_DEVICE std::uint32_t escape_bytes() const {
    return form.bytes - escapes_at();
  }

  // Nibbles fill the low halves of all bytes and then the high halves, so that a GPU turns them
  // into bytes in place.

  /// Nibbles count up from `low`, and step over the common exponents.
  [[nodiscard]] TF_HOST_DEVICE std::uint32_t exponent_for(std::uint32_t nibble) const {
    const std::uint32_t exponent = form.low + nibble;
    return (exponent < form.base ? exponent : exponent + kEscape) & 255U;
  }

  [[nodiscard]] TF_HOST_DEVICE std::uint32_t nibble_for(std::uint32_t exponent) const {
    return (exponent - form.low - (exponent < form.base ? 0 : kEscape)) & 15U;
  }
};

TF_HOST_DEVICE constexpr std::uint32_t exponent_of(std::uint32_t value) {
  return (value >> 7U) & 255U;
}

TF_HOST_DEVICE constexpr std::uint32_t code_of(std::uint32_t exponent, std::uint32_t base) {
  return exponent - base < kEscape ? exponent - base : kEscape;
}

/// Which of a group of eight values goes into the histogram. It shifts from token to token, so that
/// every channel is seen.
TF_HOST_DEVICE constexpr std::uint32_t sampled(std::uint32_t group) {
  return (group + (group >> 3U) + (group >> 6U) + (group >> 9U)) % 8;
}

/// The first of the seven neighbouring exponents that are most common.
TF_HOST_DEVICE std::uint32_t best_base(const std::uint32_t* histogram) {
  std::uint32_t base = 0;
  std::uint32_t most = 0;
  std::uint32_t covered = 0;
  for (std::uint32_t top = 0; top < 256; ++top) {
    covered += histogram[top] - (top < kEscape ? 0 : histogram[top - kEscape]);
    if (top + 1 >= kEscape && covered > most) {
      most = covered;
      base = top + 1 - kEscape;
    }
  }
  return base;
}

/// What a pass over all exponents of a segment finds.
struct Survey {
  std::uint32_t base;
  std::uint32_t escapes;
  std::uint32_t lowest;
  std::uint32_t highest;
};

TF_HOST_DEVICE Form raw_form(std::uint32_t raw_bytes) {
  return {0, whole_units(raw_bytes), Mode::raw, 0, 0, {}};
}

/// The smallest form.
TF_HOST_DEVICE Form choose_form(std::uint32_t raw_bytes, Survey survey) {
  const std::uint32_t low = survey.lowest < survey.base ? survey.lowest : survey.base;
  const bool nibbles = survey.highest < low + kEscape + 16;
  const std::uint32_t list = whole_units(nibbles ? (survey.escapes + 1) / 2 : survey.escapes);
  const std::uint32_t bytes = Packed{raw_bytes / 2, {}}.escapes_at() + list;
  if (bytes >= raw_bytes) return raw_form(raw_bytes);
  return {0,
          bytes,
          nibbles ? Mode::nibble_escapes : Mode::byte_escapes,
          static_cast<std::uint8_t>(survey.base),
          static_cast<std::uint8_t>(nibbles ? low : 0),
          {}};
}

/// Whether a form that was read from a record is safe to follow.
TF_HOST_DEVICE bool sound(Form form, std::uint32_t raw_bytes, std::uint32_t record_bytes) {
  if ((form.offset | form.bytes) % kUnit != 0 || form.offset > record_bytes ||
      form.bytes > record_bytes - form.offset) {
    return false;
  }
  if (form.mode == Mode::raw) return form.bytes == whole_units(raw_bytes);
  return form.mode <= Mode::byte_escapes && packable(raw_bytes) && form.base <= 256 - kEscape &&
         form.bytes < raw_bytes && form.bytes >= Packed{raw_bytes / 2, form}.escapes_at();
}

}  // namespace tokenferry::record
