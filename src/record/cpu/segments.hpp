#pragma once

#include <array>
#include <cstddef>

#include "record/cpu/aead.hpp"
#include "record/cpu/packing.hpp"
#include "record/format.hpp"

namespace tokenferry::record {

/// Writes and reads segments on one CPU thread.
///
/// Another process may change a record at any time, and OpenSSL reads ciphertext twice: for the tag
/// and for the cipher. So it works only in this object's buffer, when it seals and when it opens.
class Segments {
 public:
  explicit Segments(const CodecLoops& loops = supported_codec_loops().front())
      : packer_(loops, vectors_) {}

  /// The smallest form, all but its offset. The size must be `packable`.
  Form measure(Runs raw) { return packer_.measure(raw); }

  /// Writes the segment and its entry.
  void write(const SealContext& context, std::uint32_t segment, Form form, Runs raw,
             std::byte* record, device::Stores stores = device::Stores::cached);

  /// Writes nothing, and returns false, if the segment fails its check. It reads only within the
  /// seal context's `record_bytes`.
  [[nodiscard]] bool read(const SealContext& context, std::uint32_t segment, Runs raw,
                          const std::byte* record, device::Stores stores = device::Stores::cached);

  /// Writes a sealed segment and its entry to the same place in another record, under another seal.
  /// Fails as `read` does.
  [[nodiscard]] bool reseal(const SealContext& context, std::uint32_t segment,
                            std::uint32_t raw_bytes, const std::byte* record,
                            const SealContext& new_context, std::byte* new_record);

  /// Ends a run of segments: forgets the key, and lets other threads see what was written.
  void finish();

 private:
  /// The segment's body, in the clear, or null if it fails its check.
  const std::byte* open(const SealContext& context, std::uint32_t segment, std::uint32_t raw_bytes,
                        const std::byte* record, Form& form);
  /// Seals the buffer if the context says so, and writes it and its entry.
  void store(const SealContext& context, std::uint32_t segment, Form form, std::byte* record,
             device::Stores stores);
  std::byte* body() { return reinterpret_cast<std::byte*>(body_.data()); }

  const device::Vectors& vectors_ = device::supported_vectors().front();
  Packer packer_;
  alignas(64) std::array<std::uint8_t, kSegmentBytes> body_{};
  Aead aead_;
};

}  // namespace tokenferry::record
