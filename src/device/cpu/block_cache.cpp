#include "device/cpu/block_cache.hpp"

#include <mutex>
#include <utility>
#include <vector>

#include "device/host_memory.hpp"

namespace tokenferry::device {
namespace {

struct Block {
  Memory memory;
  std::int64_t bytes = 0;
};

// Enough for the results of a few open batches; the block unused for longest goes first.
constexpr std::size_t kMostFreeBlocks = 8;

}  // namespace

struct BlockCache::Shelf {
  std::mutex mutex;
  std::vector<Block> free;  // Oldest first.

  /// The tightest fit, if there is one that does not tie up a far larger block.
  Block take(std::int64_t bytes) {
    const std::scoped_lock lock(mutex);
    auto best = free.end();
    for (auto block = free.begin(); block != free.end(); ++block) {
      const bool fits = block->bytes >= bytes && block->bytes <= 4 * bytes;
      if (fits && (best == free.end() || block->bytes <= best->bytes)) best = block;
    }
    if (best == free.end()) return {};
    Block taken = std::move(*best);
    free.erase(best);
    return taken;
  }

  void put(const Block& block) {
    const std::scoped_lock lock(mutex);
    if (free.size() == kMostFreeBlocks) free.erase(free.begin());
    free.push_back(block);
  }
};

BlockCache::BlockCache() : shelf_(std::make_shared<Shelf>()) {
  shelf_->free.reserve(kMostFreeBlocks);
}

Memory BlockCache::allocate(std::int64_t bytes) {
  Block block = shelf_->take(bytes);
  if (!block.memory) {
    // Untouched pages cost nothing, so a generous size lets the next, slightly larger result fit.
    block.bytes = bytes + (bytes / 2);
    block.memory = map_private(block.bytes);
  }
  return {block.memory.get(), [block, shelf = std::weak_ptr(shelf_)](std::byte*) mutable {
            if (const auto alive = shelf.lock()) alive->put(block);
            block = {};
          }};
}

}  // namespace tokenferry::device
