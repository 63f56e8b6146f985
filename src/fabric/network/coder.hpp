#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "record/format.hpp"
#include "tokenferry/tensor.hpp"

namespace tokenferry::fabric {

/// One segment of a record, with all that it takes to seal or open it.
struct SegmentTask {
  record::Form form;
  const record::SealContext* context;
  std::byte* record;
  std::byte* raw;
  std::uint32_t raw_bytes;
  std::uint32_t number;  ///< In the record.
  bool packed;           ///< Whether to try the codec.
  bool failed;
};

/// The codec and the cipher of one device. Each call queues its work on the stream. The tasks and
/// their seal contexts are in pinned memory.
class Coder {
 public:
  virtual ~Coder() = default;

  /// Chooses each `form`, all but its offset.
  virtual void measure(std::span<SegmentTask> tasks, Stream stream) = 0;
  virtual void seal(std::span<SegmentTask> tasks, Stream stream) = 0;
  /// A segment that fails its check sets `failed`, and writes nothing.
  virtual void open(std::span<SegmentTask> tasks, Stream stream) = 0;
};

std::unique_ptr<Coder> cpu_coder(int threads);
std::unique_ptr<Coder> cuda_coder(int index);

inline std::unique_ptr<Coder> open_coder(Device device, int threads) {
  return device.kind == DeviceKind::cpu ? cpu_coder(threads) : cuda_coder(device.index);
}

}  // namespace tokenferry::fabric
