#include "record/cpu/segments.hpp"

#include <algorithm>
#include <cstring>

namespace tokenferry::record {
namespace {

Message message(const SealContext& context, const Binding& binding, const std::byte* text) {
  return {context.key,
          nonce_of(binding.identity),
          std::as_bytes(std::span(&binding, 1)),
          {text, binding.form.bytes},
          context.identity.header.cipher};
}

}  // namespace

void Segments::write(const SealContext& context, std::uint32_t segment, Form form, Runs raw,
                     std::byte* record, device::Stores stores) {
  if (form.mode != Mode::raw) {
    packer_.pack(raw, form, body_.data());
  } else if (context.sealed() || form.bytes != bytes_in(raw)) {
    packer_.gather(raw, body(), device::Stores::cached);
    std::fill(body() + bytes_in(raw), body() + form.bytes, std::byte{0});
  } else {  // Nothing to do but copy.
    packer_.gather(raw, record + form.offset, stores);
    const Entry entry{form, {}};
    std::memcpy(record + entry_at(segment), &entry, sizeof entry);
    return;
  }
  store(context, segment, form, record, stores);
}

void Segments::store(const SealContext& context, std::uint32_t segment, Form form,
                     std::byte* record, device::Stores stores) {
  Entry entry{form, {}};
  if (context.sealed())
    entry.tag = aead_.seal(message(context, context.bind(segment, form), body()), body());
  std::byte* to = record + form.offset;
  vectors_.copy({body(), &to, 1, form.bytes, nullptr}, stores);
  std::memcpy(record + entry_at(segment), &entry, sizeof entry);
}

const std::byte* Segments::open(const SealContext& context, std::uint32_t segment,
                                std::uint32_t raw_bytes, const std::byte* record, Form& form) {
  const std::uint32_t record_bytes = context.identity.header.record_bytes;
  if (entry_at(segment + 1) > record_bytes) return nullptr;
  Entry entry{};
  std::memcpy(&entry, record + entry_at(segment), sizeof entry);
  form = entry.form;
  if (!sound(form, raw_bytes, record_bytes)) return nullptr;
  const std::byte* stored = record + form.offset;
  if (!context.sealed()) return stored;
  const bool genuine =
      aead_.open(message(context, context.bind(segment, form), stored), entry.tag, body());
  return genuine ? body() : nullptr;
}

bool Segments::read(const SealContext& context, std::uint32_t segment, Runs raw,
                    const std::byte* record, device::Stores stores) {
  Form form{};
  const std::byte* text = open(context, segment, bytes_in(raw), record, form);
  if (text == nullptr) return false;
  if (form.mode == Mode::raw) {
    packer_.scatter(text, raw, stores);
  } else {
    packer_.unpack(reinterpret_cast<const std::uint8_t*>(text), form, raw, stores,
                   record + form.offset + form.bytes);
  }
  return true;
}

bool Segments::reseal(const SealContext& context, std::uint32_t segment, std::uint32_t raw_bytes,
                      const std::byte* record, const SealContext& new_context,
                      std::byte* new_record) {
  Form form{};
  if (open(context, segment, raw_bytes, record, form) != body()) return false;
  store(new_context, segment, form, new_record, device::Stores::cached);
  return true;
}

void Segments::finish() {
  vectors_.fence();
  aead_.forget_key();
}

}  // namespace tokenferry::record
