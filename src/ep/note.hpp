#pragma once

#include <cstdint>
#include <span>

#include "ep/tables.hpp"

// What the ranks tell each other before rows move.
namespace tokenferry::ep {

/// A scatter sends other rows the way that a dispatch went.
enum class Call : std::uint8_t { dispatch, scatter, combine };

/// A dispatch's note is followed by its count for each bin. Another host's may hold any bytes.
struct Note {
  std::int64_t batch;     ///< Which of the group's dispatches this is, or belongs to, from 1.
  std::uint64_t seating;  ///< The placement's fingerprint, or 0.
  std::uint64_t format;   ///< Of the rows.
  Call call;
  std::uint8_t weighted;
  std::uint8_t by_legs;     ///< Whether the outbox holds each leg's rows apart.
  std::uint8_t relayed;     ///< Whether a leg to another host serves all of it.
  std::uint16_t packs;      ///< Whether the sender finds that packing pays between hosts.
  std::int16_t parts;       ///< Into how many the sender would split its `apply`.
  std::int64_t waited = 0;  ///< Nanoseconds that it waited for the notes of its last call.

  static std::int64_t bytes(int bins) {
    return round_up(std::int64_t{sizeof(Note)} + (std::int64_t{bins} * 4), 8);
  }
  [[nodiscard]] const std::int32_t* counts() const {
    return reinterpret_cast<const std::int32_t*>(this + 1);
  }
};

using Notes = std::span<const Note* const>;

inline constexpr int kMostParts = 16;

/// Throws InvalidArgument, on every rank alike, unless all made the same call.
void check_same_call(const char* operation, Notes notes);

/// Throws InvalidArgument, on every rank alike, if a dispatch has a bad id, or would give any rank
/// more rows than int32 can number.
void check_dispatch_notes(const Shape& shape, std::int64_t alignment, Notes notes);

}  // namespace tokenferry::ep
