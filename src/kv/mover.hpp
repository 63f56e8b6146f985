#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "device/backend.hpp"
#include "kv/shipment.hpp"

namespace tokenferry::kv {

enum class Direction : std::uint8_t { save, load };

/// Turns pages into records in the pool, or back, one transfer at a time. A record that fails its
/// check leaves zeros in its pages.
class Mover {
 public:
  virtual ~Mover() = default;

  /// No page is touched until `ready` has passed. `shipment` lives until the transfer has ended.
  virtual void begin(Shipment& shipment, const device::Event& ready) = 0;
  /// After `begin`, if all of a load's layers are in the pool: `move` may also start later ones.
  virtual void allow_read_ahead() {}
  /// Queues one layer, and records `done` behind its use of the pages; the last layer also queues
  /// whatever was held back. It may stop short once `cancelled` is set.
  virtual void move(std::size_t layer, const device::Event& done,
                    const std::atomic<bool>& cancelled) = 0;
  /// Records `end` behind all that is queued.
  virtual void end(const device::Event& end) = 0;
  /// Once that has passed: tells the shipment of the failures that only the device has seen.
  virtual void collect() {}

  [[nodiscard]] virtual std::int64_t staging_bytes() const { return 0; }
};

struct MoverOptions {
  Direction direction;
  device::Backend& backend;
  const Pool& pool;
  const Layout& layout;  ///< Read only while the mover is made.
  Seconds timeout;
  std::int64_t most_chunks = 0;  ///< In one shipment, so that staging can be small. 0 is no bound.
  bool from_tiers = false;  ///< Whether a lower tier sets the pace, so that staging can be small.
};

std::unique_ptr<Mover> cpu_mover(const MoverOptions& options);
/// It allocates all its staging now: a share of 128 MiB for a store, unless `staging_bytes` is
/// given, but always enough for two or three records.
std::unique_ptr<Mover> cuda_mover(const MoverOptions& options, std::int64_t staging_bytes = 0);

}  // namespace tokenferry::kv
