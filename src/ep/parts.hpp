#pragma once

#include <cstdint>
#include <utility>

#include "ep/tables.hpp"

namespace tokenferry::ep {

/// What decides into how many parts an `apply` is best split.
struct PartRule {
  std::int64_t row_bytes;
  bool queues;              ///< Whether the device works beside the host.
  bool spans;               ///< Whether the group is on several hosts.
  std::int64_t copy_bytes;  ///< The smallest part that is worth a transfer on such a device.

  [[nodiscard]] int parts(const Shape& shape, std::int64_t tokens) const {
    // With fewer rows for each expert, reading their weights once more costs more than it hides.
    constexpr std::int64_t kRowsAnExpert = 128;
    // Between CPUs, a smaller part would spend much of its time on the network's latency.
    constexpr std::int64_t kNetworkBytes = std::int64_t{512} << 10;
    if (!spans && (!queues || shape.ranks() == 1)) return 1;
    const std::int64_t expert_rows = tokens * shape.top_k * shape.ranks() / shape.placement.experts;
    const std::int64_t least = queues ? copy_bytes : kNetworkBytes;
    // Each number of parts, and how many of the smallest make up all tokens.
    for (const auto& [parts, share] : {std::pair(6, 10), std::pair(4, 6), std::pair(2, 2)}) {
      // A network is slow enough that two parts pay however few rows an expert gets.
      const bool enough_rows = expert_rows / share >= kRowsAnExpert || (spans && parts == 2);
      if (enough_rows && tokens * row_bytes / share >= least) return parts;
    }
    return 1;
  }
};

}  // namespace tokenferry::ep
