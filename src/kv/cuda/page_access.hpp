#pragma once

#include <bit>

#include "device/cuda/grid.hpp"
#include "kv/cuda/piece.hpp"
#include "kv/page_view.hpp"

namespace tokenferry::kv {

using device::Wide;

/// Divides numbers below 2^31 by a product and a shift; a GPU has no instruction for division.
class Divisor {
 public:
  explicit Divisor(std::int64_t divisor)
      : shift_(31 + std::bit_width(static_cast<std::uint64_t>(divisor - 1))),
        factor_(static_cast<std::uint32_t>(divide_up(std::int64_t{1} << shift_, divisor))) {}

  [[nodiscard]] TF_HOST_DEVICE std::uint32_t into(std::uint32_t number) const {
    return static_cast<std::uint32_t>(std::uint64_t{number} * factor_ >> shift_);
  }

 private:
  std::uint32_t shift_;
  std::uint32_t factor_;
};

/// The segment that a block takes, when the grid has one for each record and segment of a tensor.
struct BlockSegment {
  int record;
  std::uint32_t number;  ///< In the record.
  std::uint32_t raw_bytes;
  std::uint32_t first_group;
  std::uint32_t groups;

  TF_HOST_DEVICE static BlockSegment of(const PageView& view, device::Position at) {
    const auto block = static_cast<std::uint32_t>(at.block);
    const std::uint32_t own = block % view.segments();
    const std::uint32_t bytes = view.segment_bytes(own);
    return {static_cast<int>(block / view.segments()), view.first_segment + own, bytes,
            own * (record::kSegmentBytes / record::kUnit),
            record::whole_units(bytes) / record::kUnit};
  }
};

/// One tensor's pages of each record, as a row of 16-byte groups. `Unit` divides every address and
/// run. What is past the row's end or in a page that the transfer skips reads as zero.
template <class Unit>
struct PageAccess {
  static constexpr int kUnits = record::kUnit / sizeof(Unit);
  using Units = device::Pack<Unit, kUnits>;
  using Segment = BlockSegment;

  Piece piece;
  PageView view;
  Divisor by_page{view.page_bytes};
  Divisor by_run{view.run_bytes};

  [[nodiscard]] TF_HOST_DEVICE Segment segment(device::Position at) const {
    return Segment::of(view, at);
  }
  [[nodiscard]] TF_HOST_DEVICE const record::Ticket& ticket(const Segment& segment) const {
    return piece.tasks[segment.record].ticket;
  }
  [[nodiscard]] TF_HOST_DEVICE std::byte* start(const Segment& segment) const {
    return piece.buffer + piece.tasks[segment.record].offset;
  }
  [[nodiscard]] TF_HOST_DEVICE bool packed(const Segment& /*segment*/) const { return view.packed; }
  [[nodiscard]] TF_HOST_DEVICE record::Form& form(const Segment& segment) const {
    return piece.forms[(segment.record * piece.segments) + segment.number];
  }
  TF_HOST_DEVICE void fail(const Segment& segment) const { piece.tasks[segment.record].failed = 1; }

  [[nodiscard]] TF_HOST_DEVICE Unit* find(int record, std::uint32_t byte) const {
    const std::uint32_t page = by_page.into(byte);
    const std::int64_t index = piece.first_id + (record * piece.chunk_pages) + page;
    if (byte >= view.chunk_bytes || index < 0 || index >= piece.id_count) return nullptr;
    const std::uint32_t in_page = byte - (page * static_cast<std::uint32_t>(view.page_bytes));
    const std::uint32_t run = by_run.into(in_page);
    return reinterpret_cast<Unit*>(view.page(piece.ids[index]) + view.run_offset(run) +
                                   (in_page - (run * static_cast<std::uint32_t>(view.run_bytes))));
  }

  [[nodiscard]] TF_HOST_DEVICE Wide read(const Segment& segment, std::uint32_t group) const {
    group += segment.first_group;
    Units units{};
    TF_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      if (const Unit* from = find(segment.record, ((group * kUnits) + i) * sizeof(Unit)))
        units.items[i] = *from;
    }
    return same_bits<Wide>(units);
  }

  TF_HOST_DEVICE void write(const Segment& segment, std::uint32_t group, Wide value) const {
    write(segment.record, segment.first_group + group, value);
  }

  TF_HOST_DEVICE void write(int record, std::uint32_t group, Wide value) const {
    const auto units = same_bits<Units>(value);
    TF_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      if (Unit* to = find(record, ((group * kUnits) + i) * sizeof(Unit))) *to = units.items[i];
    }
  }
};

}  // namespace tokenferry::kv
