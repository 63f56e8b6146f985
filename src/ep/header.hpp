#pragma once

#include <cstdint>
#include <span>

#include "ep/tables.hpp"

// The header: what the ranks tell each other about a call before its rows move.
namespace tokenferry::ep {

/// A scatter sends other rows the way that a dispatch went.
enum class Call : std::uint8_t { dispatch, scatter, combine };

/// The name in errors and traces.
constexpr const char* name_of(Call call) { return call == Call::combine ? "combine" : "dispatch"; }

/// A dispatch's header is followed by its count for each bin. Another host's may hold any bytes.
struct Header {
  std::int64_t batch;           ///< Which of the group's dispatches this is, or belongs to, from 1.
  std::uint64_t placement_map;  ///< The placement's fingerprint, or 0.
  std::uint64_t format;         ///< Of the rows.
  Call call;
  std::uint8_t weighted;
  std::uint8_t by_destination;  ///< Whether the outbox holds each destination's rows apart.
  std::uint8_t relayed;         ///< Whether one rank of each other host receives for all of them.
  std::uint16_t packs;          ///< Whether the sender finds that packing pays between hosts.
  std::int16_t parts;           ///< Into how many the sender would split its `apply`.
  std::int64_t waited = 0;      ///< Nanoseconds that it waited for the headers of its last call.

  static std::int64_t bytes(int bins) {
    return round_up(std::int64_t{sizeof(Header)} + (std::int64_t{bins} * 4), 8);
  }
  [[nodiscard]] const std::int32_t* counts() const {
    return reinterpret_cast<const std::int32_t*>(this + 1);
  }
};

using Headers = std::span<const Header* const>;

inline constexpr int kMostParts = 16;

/// Whether `check_same_call` would pass the two.
bool same_call(const Header& one, const Header& other);

/// Throws InvalidArgument, on every rank alike, unless all made the same call.
void check_same_call(const char* operation, Headers headers);

/// Throws InvalidArgument, on every rank alike, if a dispatch has a bad id, or would give any rank
/// more rows than int32 can number.
void check_dispatch_headers(const Shape& shape, std::int64_t alignment, Headers headers);

}  // namespace tokenferry::ep
