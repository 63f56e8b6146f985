#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "record/digest.hpp"

// All that the cache knows of what it holds. Chunks are numbered from the start of their sequence.
namespace tokenferry::kv {

using Key = record::Digest;

/// Bytes of the pool, or of a tier's files.
struct Extent {
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
};

/// Where each layer of a chunk is.
using Records = std::vector<Extent>;

/// The sizes that a client's chunks may have.
struct ChunkFormat {
  struct Bounds {
    std::int64_t least;
    std::int64_t most;
  };

  std::vector<Bounds> records;  ///< One for each layer.
  std::int64_t smallest = 0;    ///< Bounds on all records of a chunk together.
  std::int64_t largest = 0;
  bool sealed = false;  ///< If not, the lower tiers add a checksum to each record.
};

/// The chunks of one prompt.
struct Sequence {
  std::vector<Key> keys;
  ChunkFormat format;
  std::string tenant;
};

struct ChunkCounts {
  std::int64_t chunks = 0;
  std::int64_t stored_bytes = 0;
  std::int64_t leased = 0;
  std::int64_t refused = 0;
  std::int64_t evicted = 0;
};

}  // namespace tokenferry::kv
