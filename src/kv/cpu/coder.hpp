#pragma once

#include <atomic>
#include <cstdint>

#include "core/thread_pool.hpp"
#include "device/cpu/vectors.hpp"
#include "kv/shipment.hpp"

namespace tokenferry::kv {

/// One layer of some chunks of a shipment, and where their pages are in host memory.
struct HostPiece {
  Shipment& shipment;
  std::size_t layer;
  std::int64_t first;
  std::int64_t end;
  const Layer& views;
  const PageList& pages;
  device::Stores stores;
  const std::atomic<bool>& cancelled;
};

/// Turns pages in host memory into records in the pool, or back, on all of the host's threads.
class HostCoder {
 public:
  explicit HostCoder(const Pool& pool);

  /// A record that fails its check leaves zeros in its pages, and the shipment is told.
  void load(const HostPiece& piece);
  void save(const HostPiece& piece);

 private:
  const Pool& pool_;
  ThreadPool threads_;
  device::Vectors vectors_;
};

}  // namespace tokenferry::kv
