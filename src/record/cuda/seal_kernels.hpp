#pragma once

#include "record/cuda/segment_block.hpp"

// Measuring is a kernel of its own, because a segment's place depends on the sizes of all before
// it.
namespace tokenferry::record {

/// Chooses a segment's form.
template <class Access>
struct Measure {
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kPhases = 5;
  struct Shared {
    std::uint32_t histogram[kThreads];
    Survey survey;
    Access::Segment segment;
  };

  Access access;

  TF_HOST_DEVICE void operator()(int phase, device::Position at, Shared& shared) const {
    if (phase == 0) {
      shared.histogram[at.thread] = 0;
      if (at.thread == 0) shared.segment = access.segment(at);
      return;
    }
    const auto segment = shared.segment;
    const bool packing = access.packed(segment) && packable(segment.raw_bytes);
    const auto read = [&](std::uint32_t group) { return access.read(segment, group); };
    if (phase == 1 && packing) {
      for_groups(at.thread, segment.groups, read, [&](std::uint32_t group, Wide values) {
        device::atomic_add(shared.histogram[(exponents_of(values) >> (8 * sampled(group))) & 255U],
                           1);
      });
    } else if (phase == 2 && packing && at.thread == 0) {
      shared.survey = {best_base(shared.histogram), 0, 255, 0};
    } else if (phase == 3 && packing) {
      Survey own{shared.survey.base, 0, 255, 0};
      for_groups(at.thread, segment.groups, read,
                 [&](std::uint32_t, Wide values) { add(own, values); });
      device::atomic_add(shared.survey.escapes, own.escapes);
      device::atomic_min(shared.survey.lowest, own.lowest);
      device::atomic_max(shared.survey.highest, own.highest);
    } else if (phase == 4 && at.thread == 0) {
      access.form(segment) =
          packing ? choose_form(segment.raw_bytes, shared.survey) : raw_form(segment.raw_bytes);
    }
  }

  TF_HOST_DEVICE static void add(Survey& survey, Wide values) {
    TF_UNROLL
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t exponent = exponent_of(value_in(values, i));
      survey.escapes += code_of(exponent, survey.base) == kEscape ? 1 : 0;
      survey.lowest = exponent < survey.lowest ? exponent : survey.lowest;
      survey.highest = exponent > survey.highest ? exponent : survey.highest;
    }
  }
};

/// Gathers, packs and seals a segment.
template <class Access>
struct Seal {
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kEscapes = 2 + EscapeIndex::kPhases;
  static constexpr int kEncrypt = kEscapes + 2;
  static constexpr int kPhases = kEncrypt + 1 + BlockAead::kPhases;
  using Shared = SegmentBlock<typename Access::Segment>;

  Access access;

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
    const auto segment = shared.segment = access.segment(at);
    const Ticket& ticket = access.ticket(segment);
    shared.record_start = access.start(segment);
    shared.entry = {access.form(segment), {}};
    shared.set_up(ticket);
  }

  TF_HOST_DEVICE void gather(int thread, Shared& shared) const {
    const auto segment = shared.segment;
    const Packed packed = shared.packed();
    const bool packing = shared.is_packed();
    for_groups(
        thread, segment.groups, [&](std::uint32_t group) { return access.read(segment, group); },
        [&](std::uint32_t group, Wide values) {
          if (packing) {
            pack_group(values, shared.body(), packed, group);
          } else {
            shared.aead.text()[group] = values;
          }
        });
    for (int unit = static_cast<int>(packed.escapes_at() / kUnit) + thread;
         packing && unit < shared.aead.text_units(); unit += kThreads) {
      shared.aead.text()[unit] = {};
    }
    if (shared.sealed && thread == kThreads - 1) shared.aead.prepare();
  }

  /// The values are read again, by way of the cache: shared memory has no room for them.
  TF_HOST_DEVICE void write_escapes(bool high_half, int thread, Shared& shared) const {
    const auto segment = shared.segment;
    const Packed packed = shared.packed();
    for (std::uint32_t group = thread; group < segment.groups; group += kThreads) {
      std::uint64_t exponents = 0;
      bool known = false;
      shared.escapes.for_each(shared.body(), packed, group, [&](int at, std::uint32_t index) {
        if (packed.in_high_half(index) != high_half) return;
        if (!known) exponents = exponents_of(access.read(segment, group));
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
    if (step + 1 == BlockAead::kPhases && thread == 0) {
      *shared.stored_entry() = {shared.entry.form, shared.sealed ? shared.aead.tag : Tag{}};
    }
  }
};

}  // namespace tokenferry::record
