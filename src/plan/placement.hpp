#pragma once

#include <cstdint>

#include "core/host_device.hpp"

namespace tokenferry::plan {

/// Experts in contiguous runs. By default the runs are even, and where the experts do not divide,
/// the first ranks have one more.
struct Placement {
  int experts;
  int ranks;
  const std::int32_t* firsts = nullptr;  ///< [ranks + 1], for runs of other lengths.

  [[nodiscard]] TF_HOST_DEVICE int first(int rank) const {
    if (firsts != nullptr) return firsts[rank];
    const int extra = experts % ranks;
    return (rank * (experts / ranks)) + (rank < extra ? rank : extra);
  }

  [[nodiscard]] TF_HOST_DEVICE int count(int rank) const { return first(rank + 1) - first(rank); }

  [[nodiscard]] TF_HOST_DEVICE int owner(int expert) const {
    if (firsts != nullptr) {
      int low = 0;
      for (int high = ranks; high - low > 1;) {
        const int middle = (low + high) / 2;
        (firsts[middle] <= expert ? low : high) = middle;
      }
      return low;
    }
    const int share = experts / ranks;
    const int extra = experts % ranks;
    return expert < extra * (share + 1) ? expert / (share + 1) : (expert - extra) / share;
  }
};

}  // namespace tokenferry::plan
