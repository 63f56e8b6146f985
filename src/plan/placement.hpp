#pragma once

#include "core/host_device.hpp"

namespace tokenferry::plan {

/// Experts in contiguous runs. Where they do not divide, the first ranks have one more.
struct Placement {
  int experts;
  int ranks;

  [[nodiscard]] TF_HOST_DEVICE int first(int rank) const {
    const int extra = experts % ranks;
    return (rank * (experts / ranks)) + (rank < extra ? rank : extra);
  }

  [[nodiscard]] TF_HOST_DEVICE int count(int rank) const { return first(rank + 1) - first(rank); }

  [[nodiscard]] TF_HOST_DEVICE int owner(int expert) const {
    const int share = experts / ranks;
    const int extra = experts % ranks;
    return expert < extra * (share + 1) ? expert / (share + 1) : (expert - extra) / share;
  }
};

}  // namespace tokenferry::plan
