#pragma once

#include <cstdint>
#include <memory>

#include "device/backend.hpp"

namespace tokenferry::device {

/// Reuses large host blocks. `malloc` returns those to the kernel, and faulting them in again costs
/// several times the copy that fills them. Blocks may outlive the cache and be freed on any thread.
class BlockCache {
 public:
  /// `malloc` reuses smaller blocks by itself.
  static constexpr std::int64_t kSmallest = std::int64_t{128} << 10;

  BlockCache();

  Memory allocate(std::int64_t bytes);

 private:
  struct Shelf;
  std::shared_ptr<Shelf> shelf_;
};

}  // namespace tokenferry::device
