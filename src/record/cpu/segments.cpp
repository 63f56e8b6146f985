#include "record/cpu/segments.hpp"

#include <algorithm>
#include <cstring>

#include "record/cpu/packing.hpp"

namespace tokenferry::record {
namespace {

Message message(const SealContext& context, const Binding& binding, const void* text) {
  return {context.key,
          nonce_of(binding.identity),
          std::as_bytes(std::span(&binding, 1)),
          {static_cast<const std::byte*>(text), binding.form.bytes}};
}

}  // namespace

Form Segments::measure(std::uint32_t raw_bytes) const {
  return record::measure({values_.data(), raw_bytes / 2});
}

void Segments::write(const SealContext& context, std::uint32_t segment, Form form,
                     std::uint32_t raw_bytes, std::byte* record) {
  const void* body = raw();
  if (form.mode == Mode::raw) {
    std::fill(raw() + raw_bytes, raw() + form.bytes, std::byte{0});
  } else {
    pack({values_.data(), raw_bytes / 2}, form, body_.data());
    body = body_.data();
  }
  Entry entry{form, {}};
  if (context.sealed()) {
    entry.tag =
        aead_.seal(message(context, context.bind(segment, form), body), record + form.offset);
  } else {
    std::memcpy(record + form.offset, body, form.bytes);
  }
  std::memcpy(record + entry_at(segment), &entry, sizeof entry);
}

const std::byte* Segments::read(const SealContext& context, std::uint32_t segment,
                                std::uint32_t raw_bytes, const std::byte* record) {
  const std::uint32_t record_bytes = context.identity.header.record_bytes;
  if (entry_at(segment + 1) > record_bytes) return nullptr;
  Entry entry{};
  std::memcpy(&entry, record + entry_at(segment), sizeof entry);
  if (!sound(entry.form, raw_bytes, record_bytes)) return nullptr;
  const void* body = record + entry.form.offset;
  if (context.sealed()) {
    // OpenSSL reads the text twice, to check it and to decrypt it. A private copy cannot change in
    // between.
    std::memcpy(body_.data(), body, entry.form.bytes);
    body = body_.data();
    if (!aead_.open(message(context, context.bind(segment, entry.form), body), entry.tag,
                    body_.data()))
      return nullptr;
  }
  if (entry.form.mode == Mode::raw) return static_cast<const std::byte*>(body);
  unpack(static_cast<const std::uint8_t*>(body), entry.form, {values_.data(), raw_bytes / 2},
         record + entry.form.offset + entry.form.bytes);
  return raw();
}

}  // namespace tokenferry::record
