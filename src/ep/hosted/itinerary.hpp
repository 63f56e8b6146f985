#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ep/routing.hpp"

// A routing as lists for a device that can only gather rows by index, multiply, add, and take part
// in an all-to-all. Rows that arrive lie in one *pool*, hop after hop, and within a hop by sender.
namespace tokenferry::ep {

/// Entries of `Itinerary::indices`, or of `Itinerary::factors`.
struct Stretch {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// Consecutive results of a sum, few enough for the scratch memory. They are added up with the
/// longest list of terms first, so that those with an i-th term are the first `lengths[i]`.
struct Piece {
  std::int64_t first = 0;
  Stretch own;      ///< The caller's rows that are terms.
  Stretch arrived;  ///< The pool's.
  /// Where there are both: takes them, joined, to the order of adding. Otherwise they are in it.
  Stretch order;
  Stretch weights;  ///< In the order of adding: all first terms, then all second ones.
  std::vector<std::int64_t> lengths;
  Stretch places;  ///< Of each result among the sums.
};

using Sums = std::vector<Piece>;

/// One all-to-all.
struct Hop {
  std::vector<std::int64_t> sent;      ///< Rows, by rank.
  std::vector<std::int64_t> received;  ///< Likewise.
  std::int64_t landing = 0;            ///< The pool's row at which those start.
  /// What is sent, if it needs no sums: rows of the pool on the way out, the caller's on the way
  /// back.
  std::optional<Stretch> rows;
  Sums sums;
};

/// Either direction. All ranks make the same number of hops: two if any relays.
struct Way {
  std::vector<Hop> hops;
  std::int64_t pool_rows = 0;
};

struct Itinerary : Routing {
  Way out;  ///< Its pool starts with this rank's tokens and a row of zeros.
  Way back;
  Stretch sources;  ///< For each row of the batch, the pool's.
  Stretch weights;
  Stretch slots;
  Stretch offsets;
  Stretch counts;
  Sums totals;
  std::vector<std::int32_t> indices;
  std::vector<float> factors;
};

}  // namespace tokenferry::ep
