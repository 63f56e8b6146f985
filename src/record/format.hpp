#pragma once

#include <cstdint>

#include "core/host_device.hpp"

// A record is a header, an entry for each segment, and the segments. Each segment is packed and
// sealed on its own, so that a GPU block or a CPU thread can open it alone.
// docs/reference/formats.md is the specification. The arrays are plain because kernels use these
// structs.
namespace tokenferry::record {

inline constexpr std::uint8_t kVersion = 1;            ///< Unless `version_for` says otherwise.
inline constexpr std::uint32_t kSegmentBytes = 32768;  ///< Raw; a tensor's last may be shorter.
inline constexpr std::uint32_t kUnit = 16;             ///< Every offset and size is a multiple.

enum class Codec : std::uint8_t { none, bfloat16 };
enum class Cipher : std::uint8_t { none, chacha20_poly1305, aes256_gcm };

/// Version 2 adds only a cipher, so all other records are still written as version 1.
constexpr std::uint8_t version_for(Cipher cipher) {
  return cipher == Cipher::aes256_gcm ? 2 : kVersion;
}

struct alignas(kUnit) Header {
  std::uint8_t version;
  Codec codec;
  Cipher cipher;
  std::uint8_t zero;
  std::uint32_t key_id;
  std::uint32_t record_bytes;
  std::uint32_t raw_bytes;
  std::uint8_t salt[32];  ///< From which the writer derived its key.
  std::uint64_t serial;   ///< Counts the writer's records. With a segment's number, its nonce.
  std::uint64_t zeros;
};

enum class Mode : std::uint8_t { raw, nibble_escapes, byte_escapes };

/// Where a segment lies in its record, and how it is packed.
struct alignas(kUnit) Form {
  std::uint32_t offset;
  std::uint32_t bytes;
  Mode mode;
  std::uint8_t base;  ///< The lowest of the seven common exponents.
  std::uint8_t low;   ///< The lowest exponent that a nibble escape can name.
  std::uint8_t zeros[5];
};

struct alignas(kUnit) Tag {
  std::uint32_t words[4];
};

struct Entry {
  Form form;
  Tag tag;
};

/// What a record belongs to. It is not stored: the reader says what it expects.
struct alignas(kUnit) Identity {
  Header header;
  std::uint8_t chunk_key[32];
  std::uint32_t layer;
  std::uint32_t segment;
  std::uint64_t zeros;
};

/// A segment's associated data.
struct Binding {
  Identity identity;
  Form form;
};

/// All that it takes to seal or open one record.
struct SealContext {
  Identity identity;
  std::uint32_t key[8];

  [[nodiscard]] TF_HOST_DEVICE bool sealed() const {
    return identity.header.cipher != Cipher::none;
  }

  [[nodiscard]] TF_HOST_DEVICE Binding bind(std::uint32_t segment, Form form) const {
    Binding binding{identity, form};
    binding.identity.segment = segment;
    return binding;
  }
};

struct Nonce {
  std::uint32_t words[3];
};

TF_HOST_DEVICE Nonce nonce_of(const Identity& identity) {
  const std::uint64_t serial = identity.header.serial;
  return {{identity.segment, static_cast<std::uint32_t>(serial),
           static_cast<std::uint32_t>(serial >> 32U)}};
}

static_assert(sizeof(Header) == 64 && sizeof(Entry) == 32 && sizeof(Binding) == 128);

/// Also where the segments start, if `segment` is their number.
TF_HOST_DEVICE constexpr std::uint32_t entry_at(std::uint32_t segment) {
  return static_cast<std::uint32_t>(sizeof(Header) + (segment * sizeof(Entry)));
}

TF_HOST_DEVICE constexpr std::uint32_t whole_units(std::uint32_t bytes) {
  return (bytes + kUnit - 1) / kUnit * kUnit;
}

/// Gives each form its offset, and returns the size of the record.
TF_HOST_DEVICE std::uint32_t arrange(Form* forms, std::uint32_t segments) {
  std::uint32_t offset = entry_at(segments);
  for (std::uint32_t i = 0; i < segments; ++i) {
    forms[i].offset = offset;
    offset += forms[i].bytes;
  }
  return offset;
}

}  // namespace tokenferry::record
