#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "device/backend.hpp"
#include "kv/client/record_batch.hpp"

namespace tokenferry::kv {

/// Turns pages into records in the pool, or back, one transfer at a time. A record that fails its
/// check leaves zeros in its pages.
class Mover {
 public:
  virtual ~Mover() = default;

  /// No page is touched until `ready` has passed. `pass` lives until the transfer has ended.
  virtual void begin(const Pass& pass, const device::Event& ready) = 0;
  /// After `begin`, if all of a load's layers are in the pool: `move` may also start later ones.
  virtual void allow_read_ahead() {}
  /// Queues the next item, and records `done` behind its use of the pages; the last also queues
  /// whatever was held back. It may stop short once `cancelled` is set.
  virtual void move(std::size_t item, const device::Event& done,
                    const std::atomic<bool>& cancelled) = 0;
  /// Records `end` behind all that is queued.
  virtual void end(const device::Event& end) = 0;
  /// Once that has passed: tells the batches of the failures that only the device has seen.
  virtual void collect() {}

  /// What it seals with. Every mover opens both ciphers.
  [[nodiscard]] virtual record::Cipher cipher() const { return record::Cipher::chacha20_poly1305; }
  [[nodiscard]] virtual std::int64_t staging_bytes() const { return 0; }
};

struct MoverOptions {
  Direction direction;
  device::Backend& backend;
  const PinnedPool* pool;  ///< Null if it is a server's, and so may change.
  const Layout& layout;    ///< Of all series. Read only while the mover is made.
  Seconds timeout;
  std::int64_t most_chunks;  ///< In one pass.
  // Either of these lets staging be small.
  bool from_tiers = false;   ///< A lower tier sets the pace.
  bool short_loads = false;  ///< It serves only slices.
};

std::unique_ptr<Mover> cpu_mover(const MoverOptions& options);
/// It allocates all its staging now: a share of 128 MiB for a store, unless `staging_bytes` is
/// given, but always enough for two or three records.
std::unique_ptr<Mover> cuda_mover(const MoverOptions& options, std::int64_t staging_bytes = 0);

/// The host's threads can reach the pages, unless the device has memory of its own.
inline std::unique_ptr<Mover> native_mover(const MoverOptions& options) {
  return options.backend.peer_memory() == nullptr ? cpu_mover(options) : cuda_mover(options);
}

}  // namespace tokenferry::kv
