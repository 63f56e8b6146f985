#pragma once

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iterator>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fabric/network/messages.hpp"
#include "record/cpu/segments.hpp"
#include "record/seal_contexts.hpp"
#include "tokenferry/errors.hpp"

// The stored samples, and the parsers as the tests and the fuzzer drive them.
namespace tokenferry::testing {

inline std::string sample_file(const std::string& name) {
  std::ifstream file(TF_TEST_DATA "/" + name, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

/// The raw sizes of the sample record's segments.
inline constexpr std::array<std::uint32_t, 3> kSampleSegments{512, 512, 22};

inline record::Subject sample_subject() {
  record::Subject subject{{}, 3, 512 + 512 + 22};
  subject.chunk_key.fill(std::byte{0xc5});
  return subject;
}

inline record::SealContexts sample_contexts(record::Cipher cipher) {
  static const auto keys =
      record::KeyRing::parse(sample_file("keys-v1.txt"), "sample").of("sample", "default");
  return {keys, record::Codec::bfloat16, cipher};
}

/// The raw bytes of a record that is laid out as the sample is, or nothing if it fails.
inline std::optional<std::string> open_record(std::span<const std::byte> bytes,
                                              record::Cipher cipher) {
  static record::Segments segments;
  const std::vector record(bytes.begin(), bytes.end());  // So that a sanitizer sees its end.
  const auto context = sample_contexts(cipher).to_read(sample_subject(), record);
  std::string raw;
  for (std::uint32_t i = 0; i < kSampleSegments.size(); ++i) {
    std::string part(kSampleSegments[i], '\0');
    const record::Run run{reinterpret_cast<std::byte*>(part.data()), kSampleSegments[i]};
    if (!segments.read(context, i, {&run, 1}, record.data())) return std::nullopt;
    raw += part;
  }
  return raw;
}

/// Without its seal, so that any bytes reach the decoder.
inline bool unpacks(std::span<const std::byte> bytes) {
  std::vector record(bytes.begin(), bytes.end());
  if (record.size() >= sizeof(record::Header)) {
    const record::Header header{
        record::kVersion,           {}, {}, 0, 0, static_cast<std::uint32_t>(record.size()),
        sample_subject().raw_bytes, {}, 0,  0};
    std::memcpy(record.data(), &header, sizeof header);
  }
  return open_record(record, record::Cipher::none).has_value();
}

/// Takes `bytes` as a peer's header and message for 512 packed bytes, without a seal. `mend` gives
/// it the header that fits, so that any bytes reach the decoder.
inline bool takes_message(std::span<const std::byte> bytes, bool mend) {
  static const auto backend = device::open_cpu();
  static const auto coder = fabric::cpu_coder(1);
  if (bytes.size() < sizeof(record::Header)) return false;
  std::vector<std::byte> rows(512);
  std::array<fabric::Channel, 1> channels;
  fabric::Messages messages(*backend, fabric::MemoryKind::host, 512);
  messages.cut(std::array{fabric::Extent{{0, rows}, true}}, channels, fabric::Content::rows);
  auto headers = messages.headers(1);
  headers[0][0].record_bytes = static_cast<std::uint32_t>(bytes.size());
  if (!mend) std::memcpy(headers[0].data(), bytes.data(), sizeof(record::Header));
  if (messages.accept(headers)) return false;
  // As a collective does, this fills all the room that it is given.
  const auto place = messages.parts(0)[0].bytes;
  const auto message = bytes.subspan(sizeof(record::Header));
  std::ranges::fill(place, std::byte{0});
  std::copy_n(message.begin(), std::min(message.size(), place.size()), place.begin());
  coder->open(messages.tasks(), {});
  return !messages.failure();
}

/// Throws if a ring that was read does not come back from its own text.
inline bool parses_as_keys(std::string_view text) {
  record::KeyRing ring;
  try {
    ring = record::KeyRing::parse(text, "fuzz");
  } catch (const InvalidArgument&) {
    return false;
  }
  const auto written = ring.text(text);
  if (record::KeyRing::parse({written.data(), written.size()}, "again").text() != ring.text())
    throw Error("a key file changed when it was written and read again");
  try {
    return !ring.of("fuzz", "default").sealing.empty();
  } catch (const AccessDenied&) {
    return false;
  }
}

}  // namespace tokenferry::testing
