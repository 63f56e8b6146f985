#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "record/codec.hpp"
#include "record/cpu/codec_loops.hpp"

namespace tokenferry::record {

/// Contiguous raw bytes of a segment. Bytes that a reader does not want have no address.
struct Run {
  std::byte* address;
  std::uint32_t bytes;
};

/// All raw bytes of a segment, in order.
using Runs = std::span<const Run>;

std::uint32_t bytes_in(Runs runs);

/// The codec on one CPU thread, a segment at a time. It works where the raw bytes lie, unless their
/// runs are not whole blocks. The number of values is a multiple of 128.
class Packer {
 public:
  Packer(const CodecLoops& loops, const device::Vectors& vectors)
      : loops_(loops), vectors_(vectors) {}

  Form measure(Runs raw);
  /// Writes `form.bytes`, whatever the values have become since they were measured.
  void pack(Runs raw, Form form, std::uint8_t* body);
  /// `body` may change meanwhile, and then gives other values and nothing worse. The memory at
  /// `next` is fetched into the cache, and need not exist.
  void unpack(const std::uint8_t* body, Form form, Runs raw, device::Stores stores,
              const std::byte* next = nullptr);

  // Without the codec.
  void gather(Runs raw, std::byte* to, device::Stores stores) const;
  void scatter(const std::byte* from, Runs raw, device::Stores stores) const;

 private:
  /// Calls `visit(task, first)` for each run of whole blocks, with the number of its first value.
  template <class Visit>
  void for_blocks(Runs raw, const Visit& visit);
  /// Fills `escapes_`, and returns their number.
  std::uint32_t read_escapes(const std::uint8_t* body, Packed packed);

  const CodecLoops& loops_;
  const device::Vectors& vectors_;
  alignas(64) std::array<std::byte, kSegmentBytes> values_{};
  alignas(64) std::array<std::uint8_t, kSegmentBytes / 2> exponents_{};
  // A list has under 5 bits a value, so under two nibbles for each.
  alignas(64) std::array<std::uint8_t, kSegmentBytes> escapes_{};
};

}  // namespace tokenferry::record
