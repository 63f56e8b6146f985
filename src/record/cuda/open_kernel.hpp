#pragma once

#include "record/cuda/segment_block.hpp"

namespace tokenferry::record {

/// Checks, opens, unpacks and scatters a segment. Nothing leaves the block before its tag matches.
template <class Access>
struct Open {
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kAuthenticate = 2;
  static constexpr int kDecrypt = kAuthenticate + BlockAead::kPhases;
  static constexpr int kScatter = kDecrypt + 1 + EscapeIndex::kPhases;
  static constexpr int kPhases = kScatter + 1;
  using Shared = SegmentBlock<typename Access::Segment>;

  Access access;

  TF_HOST_DEVICE void operator()(int phase, device::Position at, Shared& shared) const {
    if (phase == 0) {
      if (at.thread == 0) read_entry(at, shared);
    } else if (!shared.good || (phase > kDecrypt && !tag_matches(shared))) {
      if (phase == kScatter && at.thread == 0) access.fail(shared.segment);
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
    const auto segment = shared.segment = access.segment(at);
    const Ticket& ticket = access.ticket(segment);
    const std::uint32_t record_bytes = ticket.identity.header.record_bytes;
    shared.record_start = access.start(segment);
    shared.good = entry_at(segment.number + 1) <= record_bytes;
    if (!shared.good) return;
    shared.entry = *shared.stored_entry();
    shared.good = sound(shared.entry.form, segment.raw_bytes, record_bytes);
    shared.set_up(ticket);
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
    const auto segment = shared.segment;
    const Packed packed = shared.packed();
    for (std::uint32_t group = thread; group < segment.groups; group += kThreads) {
      access.write(segment, group,
                   packed.form.mode == Mode::raw
                       ? shared.aead.text()[group]
                       : unpack_group(shared.body(), packed, shared.escapes, group));
    }
  }
};

}  // namespace tokenferry::record
