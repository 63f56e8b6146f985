#pragma once

#include <array>
#include <cstddef>

#include "record/cpu/aead.hpp"
#include "record/format.hpp"

namespace tokenferry::record {

/// Writes and reads segments on one CPU thread. Plain bytes pass only through its own buffers.
class Segments {
 public:
  /// Where the caller puts a segment's raw bytes before `measure` or `write`.
  std::byte* raw() { return reinterpret_cast<std::byte*>(values_.data()); }

  [[nodiscard]] Form measure(std::uint32_t raw_bytes) const;

  /// Writes the segment and its entry.
  void write(const SealContext& context, std::uint32_t segment, Form form, std::uint32_t raw_bytes,
             std::byte* record);

  /// The raw bytes, valid until the next call, or null if the segment fails its check. It reads
  /// only within the seal context's `record_bytes`.
  const std::byte* read(const SealContext& context, std::uint32_t segment, std::uint32_t raw_bytes,
                        const std::byte* record);

  /// Ends a run of segments.
  void forget_key() { aead_.forget_key(); }

 private:
  alignas(64) std::array<std::uint16_t, kSegmentBytes / 2> values_{};
  alignas(64) std::array<std::uint8_t, kSegmentBytes> body_{};
  Aead aead_;
};

}  // namespace tokenferry::record
