#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ep/routing.hpp"

// A routing as lists for a device that can only gather rows by index, multiply, add, and take part
// in an all-to-all. Rows that arrive lie in one *pool*, hop after hop, and within a hop by sender.
namespace tokenferry::ep {

/// Entries of `GatherPlan::indices`, or of `GatherPlan::factors`.
struct Slice {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// Consecutive results of a sum, few enough for the scratch memory. They are added up with the
/// longest list of terms first, so that those with an i-th term are the first `lengths[i]`.
struct SumTile {
  std::int64_t first = 0;
  Slice own;      ///< The caller's rows that are terms.
  Slice arrived;  ///< The pool's.
  /// Where there are both: takes them, joined, to the order of adding. Otherwise they are in it.
  Slice order;
  Slice weights;  ///< In the order of adding: all first terms, then all second ones.
  std::vector<std::int64_t> lengths;
  Slice positions;  ///< Of each result among the sums.
};

using Sums = std::vector<SumTile>;

/// One all-to-all.
struct Hop {
  std::vector<std::int64_t> sent;      ///< Rows, by rank.
  std::vector<std::int64_t> received;  ///< Likewise.
  std::int64_t first_row = 0;          ///< The pool's row at which those start.
  /// What is sent, if it needs no sums: rows of the pool on the way out, the caller's on the way
  /// back.
  std::optional<Slice> rows;
  Sums sums;
};

/// Either direction. All ranks make the same number of hops: two if any relays.
struct Direction {
  std::vector<Hop> hops;
  std::int64_t pool_rows = 0;
};

struct GatherPlan : Routing {
  Direction out;  ///< Its pool starts with this rank's tokens and a row of zeros.
  Direction back;
  Slice sources;  ///< For each row of the batch, the pool's.
  Slice weights;
  Slice slots;
  Slice offsets;
  Slice counts;
  Sums totals;
  std::vector<std::int32_t> indices;
  std::vector<float> factors;
};

}  // namespace tokenferry::ep
