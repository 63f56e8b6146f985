#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "device/backend.hpp"
#include "kv/layout.hpp"
#include "kv/pool.hpp"

namespace tokenferry::kv {

enum class Direction : std::uint8_t { save, load };

/// The pages of one transfer. They fill its chunks in order, but a load may leave out pages at the
/// start of the first chunk and the end of the last.
struct PageList {
  std::vector<std::int32_t> ids;
  std::int64_t skipped = 0;  ///< At the start.
};

/// Moves bytes between pages and the pool, in one direction, one transfer at a time.
class Mover {
 public:
  virtual ~Mover() = default;

  /// No page is touched until `ready` has passed. `pages` lives until the transfer has ended.
  virtual void begin(const PageList& pages, const device::Event& ready) = 0;
  /// Queues one layer. `records` has a pool offset for each chunk. It may stop short once
  /// `cancelled` is set.
  virtual void move(const Layer& layer, std::span<const std::int64_t> records,
                    const std::atomic<bool>& cancelled) = 0;
  /// Records `event` behind all that is queued.
  virtual void mark(const device::Event& event) = 0;
};

struct MoverOptions {
  Direction direction;
  device::Backend& backend;
  const Pool& pool;
  const Layout& layout;  ///< Read only while the mover is made.
  Seconds timeout;
};

std::unique_ptr<Mover> cpu_mover(const MoverOptions& options);
std::unique_ptr<Mover> cuda_mover(const MoverOptions& options);

}  // namespace tokenferry::kv
