#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ep/tables.hpp"

// What the ranks tell each other before rows move, and what each works out from it on the host.
namespace tokenferry::ep {

enum class Call : std::uint8_t { dispatch, combine, unweighted_combine };

/// A dispatch's note is followed by its count for each bin.
struct Note {
  Call call;
  std::int64_t batch;  ///< Which of the group's dispatches this is, or belongs to, from 1.
  std::int64_t tokens;

  static std::int64_t bytes(const Shape& shape) {
    return static_cast<std::int64_t>(sizeof(Note) + (shape.bins() * sizeof(std::int32_t)));
  }
  [[nodiscard]] const std::int32_t* counts() const {
    return reinterpret_cast<const std::int32_t*>(this + 1);
  }
};

using Notes = std::span<const Note* const>;

/// Throws InvalidArgument, on every rank alike, unless all made the same call.
void check_same_call(const char* operation, Notes notes);

/// The sizes of one dispatch on this rank.
struct Census {
  std::int64_t rows = 0;  ///< Of the batch, with padding.
  std::int64_t padding = 0;
  std::int64_t group_tokens = 0;
  std::int64_t most_tokens = 0;
  std::int64_t replies_out = 0;
  std::int64_t replies_in = 0;
  std::vector<std::int64_t> first_reply_at;  ///< [ranks]: where replies to this rank start there.
};

/// The tables that the host fills for the kernels, laid out in one block so that one copy moves
/// them.
struct HostTables {
  Peer* peers;               ///< [ranks]
  std::int32_t* first_rows;  ///< [ranks, local experts]
  std::int32_t* offsets;     ///< [local experts + 1]
  std::int32_t* counts;      ///< [local experts]

  HostTables(const Shape& shape, std::byte* block);
  static std::int64_t bytes(const Shape& shape);
};

/// Fills all of `tables` but the peers' addresses. Throws, on every rank alike, if any rank's batch
/// would have more rows than int32 can number.
Census take_census(const Shape& shape, std::int64_t alignment, Notes notes,
                   const HostTables& tables);

}  // namespace tokenferry::ep
