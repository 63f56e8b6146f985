#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "kv/client/layout.hpp"
#include "record/codec.hpp"

// A plain record is neither sealed nor packed. Each tensor's pages lie in it as they are, at a
// place that the layer decides, so a device can copy them without reading the record's entries.
namespace tokenferry::kv::torch {

/// Calls `visit(number, entry, raw_bytes)` for each segment of a layer's plain record.
template <class Visit>
void for_plain_entries(const Layer& layer, const Visit& visit) {
  std::uint32_t offset = record::entry_at(layer.segments);
  for (const PageView& part : layer.parts) {
    for (std::uint32_t own = 0; own < part.segments(); ++own) {
      record::Entry entry{record::raw_form(part.segment_bytes(own)), {}};
      entry.form.offset = offset;
      visit(part.first_segment + own, entry, part.segment_bytes(own));
      offset += entry.form.bytes;
    }
  }
}

/// `seal context` is the one for reading `bytes`.
inline bool is_plain(const Layer& layer, const record::SealContext& context,
                     const std::byte* bytes) {
  if (context.sealed() ||
      std::cmp_not_equal(context.identity.header.record_bytes, layer.largest_record))
    return false;
  bool plain = true;
  for_plain_entries(layer, [&](auto number, const record::Entry& entry, auto /*raw_bytes*/) {
    record::Form form{};
    std::memcpy(&form, bytes + record::entry_at(number), sizeof form);
    plain = plain && form.mode == entry.form.mode && form.offset == entry.form.offset &&
            form.bytes == entry.form.bytes;
  });
  return plain;
}

/// Writes all of a plain record but its pages.
inline void frame_plain(const Layer& layer, record::Header header, std::byte* bytes) {
  header.record_bytes = static_cast<std::uint32_t>(layer.largest_record);
  std::memcpy(bytes, &header, sizeof header);
  for_plain_entries(layer, [&](auto number, const record::Entry& entry, auto raw_bytes) {
    std::memcpy(bytes + record::entry_at(number), &entry, sizeof entry);
    std::memset(bytes + entry.form.offset + raw_bytes, 0, entry.form.bytes - raw_bytes);
  });
}

}  // namespace tokenferry::kv::torch
