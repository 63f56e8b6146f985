#pragma once

#include "record/cuda/block_codec.hpp"

// The kernels take a block for each segment. An `Access` tells them where things are:
//
//   struct Segment;                   with `number`, `raw_bytes` and `groups`
//   Segment segment(Position);        the block's
//   const Ticket& ticket(segment);
//   std::byte* start(segment);        of its record
//   bool packed(segment);             whether to try the codec
//   Form& form(segment);              what `Measure` writes and `Seal` reads
//   Wide read(segment, group);        raw bytes, with zeros past their end
//   void write(segment, group, Wide);
//   void fail(segment);
namespace tokenferry::record {

/// A segment in shared memory, where it is packed and sealed or opened and unpacked. So each byte
/// crosses device memory once in each form.
template <class Segment>
struct SegmentBlock {
  BlockAead aead;
  EscapeIndex escapes;
  Segment segment;
  Entry entry;
  std::byte* record_start;
  bool sealed;
  bool good;

  /// By one thread, once `segment` and `entry` are set.
  TF_HOST_DEVICE void set_up(const Ticket& ticket) {
    sealed = ticket.sealed();
    aead.associated_bytes = sizeof(Binding);
    aead.text_bytes = entry.form.bytes;
    if (!sealed) return;
    auto& binding = *reinterpret_cast<Binding*>(aead.associated());
    binding = ticket.bind(segment.number, entry.form);
    aead.nonce = nonce_of(binding.identity);
    for (int i = 0; i < 8; ++i) aead.key[i] = ticket.key[i];
  }

  [[nodiscard]] TF_HOST_DEVICE bool is_packed() const { return entry.form.mode != Mode::raw; }
  [[nodiscard]] TF_HOST_DEVICE Packed packed() const { return {segment.raw_bytes / 2, entry.form}; }
  TF_HOST_DEVICE std::uint8_t* body() { return reinterpret_cast<std::uint8_t*>(aead.text()); }
  [[nodiscard]] TF_HOST_DEVICE Wide* stored() const {
    return reinterpret_cast<Wide*>(record_start + entry.form.offset);
  }
  [[nodiscard]] TF_HOST_DEVICE Entry* stored_entry() const {
    return reinterpret_cast<Entry*>(record_start + entry_at(segment.number));
  }
};

/// Visits this thread's share of up to a segment's groups. All its reads come before its first
/// visit, so that they are in flight together.
template <class Read, class Visit>
TF_HOST_DEVICE void for_groups(int thread, std::uint32_t groups, Read read, Visit visit) {
  constexpr int kShare = kSegmentBytes / kUnit / kBlockThreads;
  Wide values[kShare] = {};
  TF_UNROLL
  for (int i = 0; i < kShare; ++i) {
    const std::uint32_t group = thread + (i * kBlockThreads);
    if (group < groups) values[i] = read(group);
  }
  TF_UNROLL
  for (int i = 0; i < kShare; ++i) {
    const std::uint32_t group = thread + (i * kBlockThreads);
    if (group < groups) visit(group, values[i]);
  }
}

}  // namespace tokenferry::record
