#pragma once

#include <atomic>
#include <cstdint>
#include <span>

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
  /// Processors have instructions for it, and GPUs have none.
  static constexpr record::Cipher kCipher = record::Cipher::aes256_gcm;

  HostCoder();

  /// A record that fails its check leaves zeros in its pages, and the batch is told.
  void load(const HostTask& task);
  void save(const HostTask& task);
  /// Copies a piece's records side by side to `to`, for a GPU to open. Those in `kCipher` are
  /// sealed anew, each under a random key, and their `contexts` change to match. A record that
  /// fails its check gets a context that fails.
  void reseal(RecordBatch& batch, Piece piece, std::span<record::SealContext* const> contexts,
              std::byte* to);

 private:
  ThreadPool threads_;
};

}  // namespace tokenferry::kv
