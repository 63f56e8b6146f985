#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "kv/client/cpu/coder.hpp"
#include "kv/client/cuda/staging.hpp"

namespace tokenferry::kv {

/// The kernels lack the cipher that hosts seal with. A store meets such records in a tier or a
/// server that it shares, and the host then seals them anew on their way to the GPU.
class Resealer {
 public:
  /// `most_bytes` are those of a piece.
  Resealer(const MoverOptions& options, std::int64_t most_bytes)
      : backend_(options.backend), timeout_(options.timeout), most_bytes_(most_bytes) {}

  static bool needed(std::span<const StagedRecord> records) {
    return std::ranges::any_of(records, [](const StagedRecord& record) {
      return record.context.identity.header.cipher == HostCoder::kCipher;
    });
  }

  /// Queues the copy of a piece's records to `buffer`, and changes their contexts to match.
  void copy(RecordBatch& batch, Piece range, std::span<StagedRecord> records, std::byte* buffer,
            Stream stream) {
    auto& [memory, copied] = slots_[turn_++ % slots_.size()];
    if (!memory) {  // Most stores never need it.
      copied = backend_.make_event();
      memory = backend_.allocate_pinned(most_bytes_);
    }
    backend_.finish(copied, timeout_);
    std::vector<record::SealContext*> contexts;
    for (StagedRecord& record : records) contexts.push_back(&record.context);
    coder_.reseal(batch, range, contexts, memory.get());
    const std::int64_t last = batch.extent(range.layer, range.first + range.count - 1).bytes;
    backend_.copy_one({buffer, memory.get(), records.back().offset + last}, stream);
    backend_.record(copied, stream);
  }

 private:
  struct Slot {
    device::Memory memory;
    device::Event copied;
  };

  device::Backend& backend_;
  Seconds timeout_;
  std::int64_t most_bytes_;
  HostCoder coder_;
  std::array<Slot, 2> slots_;
  std::size_t turn_ = 0;
};

}  // namespace tokenferry::kv
