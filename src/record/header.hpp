#pragma once

#include <array>
#include <cstdint>

#include "core/host_device.hpp"

namespace tokenferry::record {

enum class Codec : std::uint8_t { plain = 0 };

/// The start of every record. The payload follows it, and zero to 63 unused bytes follow that.
struct Header {
  std::uint8_t version = 1;
  Codec codec = Codec::plain;
  std::array<std::uint8_t, 2> reserved{};
  std::uint32_t key_id = 0;  ///< 0: not sealed, and the salt, nonce and tag are zero.
  std::uint64_t payload_bytes = 0;
  std::array<std::uint8_t, 20> salt{};  ///< From which the writer derived its key.
  std::array<std::uint8_t, 12> nonce{};
  std::array<std::uint8_t, 16> tag{};
};

inline constexpr std::int64_t kHeaderBytes = 64;
static_assert(sizeof(Header) == kHeaderBytes);

/// Whole cache lines, so that records side by side are all aligned for vector loads.
constexpr std::int64_t record_bytes(std::int64_t payload_bytes) {
  return kHeaderBytes + round_up(payload_bytes, 64);
}

}  // namespace tokenferry::record
