#pragma once

#include <atomic>
#include <cstdint>

#include "core/thread_pool.hpp"
#include "device/cpu/vectors.hpp"
#include "kv/client/record_batch.hpp"

namespace tokenferry::kv {

/// One layer of some chunks of a batch, and where their pages are in host memory.
struct HostTask {
  RecordBatch& batch;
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
  HostCoder();

  /// A record that fails its check leaves zeros in its pages, and the batch is told.
  void load(const HostTask& task);
  void save(const HostTask& task);

 private:
  ThreadPool threads_;
  device::Vectors vectors_;
};

}  // namespace tokenferry::kv
