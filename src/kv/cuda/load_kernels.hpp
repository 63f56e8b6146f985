#pragma once

#include "kv/cuda/segment_block.hpp"

namespace tokenferry::kv {

/// Checks, opens, unpacks and scatters a segment. Nothing leaves the block before its tag matches.
template <class Unit>
struct Open {
  static constexpr int kThreads = record::kBlockThreads;
  static constexpr int kAuthenticate = 2;
  static constexpr int kDecrypt = kAuthenticate + record::BlockAead::kPhases;
  static constexpr int kScatter = kDecrypt + 1 + record::EscapeIndex::kPhases;
  static constexpr int kPhases = kScatter + 1;
  using Shared = SegmentBlock;

  PageAccess<Unit> pages;

  TF_HOST_DEVICE void operator()(int phase, device::Position at, Shared& shared) const {
    if (phase == 0) {
      if (at.thread == 0) read_entry(at, shared);
    } else if (!shared.good || (phase > kDecrypt && !tag_matches(shared))) {
      if (phase == kScatter && at.thread == 0) pages.piece.tasks[shared.segment.record].failed = 1;
    } else if (phase == 1) {
      fetch(at.thread, shared);
    } else if (phase < kDecrypt) {
      if (shared.sealed) shared.aead.authenticate(phase - kAuthenticate, at.thread);
    } else if (phase == kDecrypt) {
      if (shared.sealed) shared.aead.apply_key_stream(at.thread);
    } else if (phase < kScatter) {
      if (shared.is_packed())
        shared.escapes.build(phase - kDecrypt - 1, at.thread, shared.body(), shared.packed());
    } else {
      scatter(at.thread, shared);
    }
  }

  TF_HOST_DEVICE void read_entry(device::Position at, Shared& shared) const {
    const BlockSegment segment = shared.segment = BlockSegment::of(pages.view, at);
    const Task& task = pages.piece.tasks[segment.record];
    const std::uint32_t record_bytes = task.ticket.identity.header.record_bytes;
    shared.record_start = pages.piece.buffer + task.offset;
    shared.good = record::entry_at(segment.number + 1) <= record_bytes;
    if (!shared.good) return;
    shared.entry = *shared.stored_entry();
    shared.good = record::sound(shared.entry.form, segment.raw_bytes, record_bytes);
    shared.set_up(task.ticket);
  }

  TF_HOST_DEVICE static void fetch(int thread, Shared& shared) {
    const Wide* stored = shared.stored();
    for_groups(
        thread, shared.aead.text_units(), [&](std::uint32_t unit) { return stored[unit]; },
        [&](std::uint32_t unit, Wide value) { shared.aead.text()[unit] = value; });
    if (shared.sealed && thread == kThreads - 1) shared.aead.prepare();
  }

  TF_HOST_DEVICE static bool tag_matches(const Shared& shared) {
    if (!shared.sealed) return true;
    std::uint32_t difference = 0;
    TF_UNROLL
    for (int i = 0; i < 4; ++i) difference |= shared.aead.tag.words[i] ^ shared.entry.tag.words[i];
    return difference == 0;
  }

  TF_HOST_DEVICE void scatter(int thread, Shared& shared) const {
    const BlockSegment segment = shared.segment;
    const record::Packed packed = shared.packed();
    for (std::uint32_t group = thread; group < segment.groups; group += kThreads) {
      pages.write(segment.record, segment.first_group + group,
                  packed.form.mode == record::Mode::raw
                      ? shared.aead.text()[group]
                      : record::unpack_group(shared.body(), packed, shared.escapes, group));
    }
  }
};

/// A block a record: zeroes the pages of one in which any segment failed, and tells the host.
template <class Unit>
struct ZeroFailed {
  static constexpr int kThreads = 128;
  static constexpr int kPhases = 1;
  struct Shared {};

  PageAccess<Unit> pages;

  TF_HOST_DEVICE void operator()(int /*phase*/, device::Position at, Shared& /*shared*/) const {
    if (pages.piece.tasks[at.block].failed == 0) return;
    if (at.thread == 0) pages.piece.results[at.block] = 1;
    for (std::uint32_t group = at.thread; group * record::kUnit < pages.view.chunk_bytes;
         group += kThreads) {
      pages.write(static_cast<int>(at.block), group, {});
    }
  }
};

}  // namespace tokenferry::kv
