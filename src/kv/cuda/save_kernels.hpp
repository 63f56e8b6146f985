#pragma once

#include "kv/cuda/segment_block.hpp"

// A save takes three kernels, because a segment's place depends on the sizes of all before it.
namespace tokenferry::kv {

/// Chooses a segment's form.
template <class Unit>
struct Measure {
  static constexpr int kThreads = record::kBlockThreads;
  static constexpr int kPhases = 5;
  struct Shared {
    std::uint32_t histogram[kThreads];
    record::Survey survey;
  };

  PageAccess<Unit> pages;

  TF_HOST_DEVICE void operator()(int phase, device::Position at, Shared& shared) const {
    const auto segment = BlockSegment::of(pages.view, at);
    const bool packing = pages.view.packed && record::packable(segment.raw_bytes);
    const auto read = [&](std::uint32_t group) {
      return pages.read(segment.record, segment.first_group + group);
    };
    if (phase == 0) {
      shared.histogram[at.thread] = 0;
    } else if (phase == 1 && packing) {
      for_groups(at.thread, segment.groups, read, [&](std::uint32_t group, Wide values) {
        device::atomic_add(
            shared.histogram[(record::exponents_of(values) >> (8 * record::sampled(group))) & 255U],
            1);
      });
    } else if (phase == 2 && packing && at.thread == 0) {
      shared.survey = {record::best_base(shared.histogram), 0, 255, 0};
    } else if (phase == 3 && packing) {
      record::Survey own{shared.survey.base, 0, 255, 0};
      for_groups(at.thread, segment.groups, read,
                 [&](std::uint32_t, Wide values) { add(own, values); });
      device::atomic_add(shared.survey.escapes, own.escapes);
      device::atomic_min(shared.survey.lowest, own.lowest);
      device::atomic_max(shared.survey.highest, own.highest);
    } else if (phase == 4 && at.thread == 0) {
      pages.piece.forms[(segment.record * pages.piece.segments) + segment.number] =
          packing ? record::choose_form(segment.raw_bytes, shared.survey)
                  : record::raw_form(segment.raw_bytes);
    }
  }

  TF_HOST_DEVICE static void add(record::Survey& survey, Wide values) {
    TF_UNROLL
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t exponent = record::exponent_of(record::value_in(values, i));
      survey.escapes += record::code_of(exponent, survey.base) == record::kEscape ? 1 : 0;
      survey.lowest = exponent < survey.lowest ? exponent : survey.lowest;
      survey.highest = exponent > survey.highest ? exponent : survey.highest;
    }
  }
};

/// One block, a thread a record: lays the records side by side, and writes their headers.
struct Arrange {
  static constexpr int kThreads = Piece::kMostRecords;
  static constexpr int kPhases = 2;
  struct Shared {
    std::uint32_t sizes[kThreads];
  };

  Piece piece;

  TF_HOST_DEVICE void operator()(int phase, device::Position at, Shared& shared) const {
    if (at.thread >= piece.records) return;
    if (phase == 0) {
      shared.sizes[at.thread] =
          record::arrange(piece.forms + (at.thread * piece.segments), piece.segments);
      return;
    }
    std::uint32_t offset = 0;
    for (int before = 0; before < at.thread; ++before) offset += shared.sizes[before];
    Task& task = piece.tasks[at.thread];
    task.offset = offset;
    piece.results[at.thread] = task.ticket.identity.header.record_bytes = shared.sizes[at.thread];
    *reinterpret_cast<record::Header*>(piece.buffer + offset) = task.ticket.identity.header;
  }
};

/// Gathers, packs and seals a segment.
template <class Unit>
struct Seal {
  static constexpr int kThreads = record::kBlockThreads;
  static constexpr int kEscapes = 2 + record::EscapeIndex::kPhases;
  static constexpr int kEncrypt = kEscapes + 2;
  static constexpr int kPhases = kEncrypt + 1 + record::BlockAead::kPhases;
  using Shared = SegmentBlock;

  PageAccess<Unit> pages;

  TF_HOST_DEVICE void operator()(int phase, device::Position at, Shared& shared) const {
    if (phase == 0) {
      if (at.thread == 0) read_form(at, shared);
    } else if (phase == 1) {
      gather(at.thread, shared);
    } else if (phase < kEncrypt && shared.is_packed()) {
      if (phase < kEscapes) {
        shared.escapes.build(phase - 2, at.thread, shared.body(), shared.packed());
      } else {
        write_escapes(phase > kEscapes, at.thread, shared);
      }
    } else if (phase == kEncrypt) {
      if (shared.sealed) shared.aead.apply_key_stream(at.thread);
    } else if (phase > kEncrypt) {
      store(phase - kEncrypt - 1, at.thread, shared);
    }
  }

  TF_HOST_DEVICE void read_form(device::Position at, Shared& shared) const {
    const BlockSegment segment = shared.segment = BlockSegment::of(pages.view, at);
    const Task& task = pages.piece.tasks[segment.record];
    shared.record_start = pages.piece.buffer + task.offset;
    shared.entry = {pages.piece.forms[(segment.record * pages.piece.segments) + segment.number],
                    {}};
    shared.set_up(task.ticket);
  }

  TF_HOST_DEVICE void gather(int thread, Shared& shared) const {
    const BlockSegment segment = shared.segment;
    const record::Packed packed = shared.packed();
    const bool packing = shared.is_packed();
    for_groups(
        thread, segment.groups,
        [&](std::uint32_t group) {
          return pages.read(segment.record, segment.first_group + group);
        },
        [&](std::uint32_t group, Wide values) {
          if (packing) {
            record::pack_group(values, shared.body(), packed, group);
          } else {
            shared.aead.text()[group] = values;
          }
        });
    for (int unit = static_cast<int>(packed.escapes_at() / record::kUnit) + thread;
         packing && unit < shared.aead.text_units(); unit += kThreads) {
      shared.aead.text()[unit] = {};
    }
    if (shared.sealed && thread == kThreads - 1) shared.aead.prepare();
  }

  /// The values come from the pages again, by way of the cache: shared memory has no room for them.
  TF_HOST_DEVICE void write_escapes(bool high_half, int thread, Shared& shared) const {
    const BlockSegment segment = shared.segment;
    const record::Packed packed = shared.packed();
    for (std::uint32_t group = thread; group < segment.groups; group += kThreads) {
      std::uint64_t exponents = 0;
      bool known = false;
      shared.escapes.for_each(shared.body(), packed, group, [&](int at, std::uint32_t index) {
        if (packed.in_high_half(index) != high_half) return;
        if (!known)
          exponents = record::exponents_of(pages.read(segment.record, segment.first_group + group));
        known = true;
        packed.write_escape(shared.body(), index, (exponents >> (8 * at)) & 255U);
      });
    }
  }

  TF_HOST_DEVICE static void store(int step, int thread, Shared& shared) {
    for (int unit = thread; step == 0 && unit < shared.aead.text_units(); unit += kThreads) {
      shared.stored()[unit] = shared.aead.text()[unit];
    }
    if (shared.sealed) shared.aead.authenticate(step, thread);
    if (step + 1 == record::BlockAead::kPhases && thread == 0) {
      *shared.stored_entry() = {shared.entry.form, shared.sealed ? shared.aead.tag : record::Tag{}};
    }
  }
};

}  // namespace tokenferry::kv
