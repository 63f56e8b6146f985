// A libFuzzer target for the record, the message and the key file: see `make fuzz`.
#include "support/parsers.hpp"

#include <cstdlib>

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  namespace testing = tokenferry::testing;
  static const std::string sample = testing::sample_file("record-v1.bin");
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  const auto bytes = std::as_bytes(std::span(text));
  testing::parses_as_keys(text);
  testing::unpacks(bytes);
  testing::takes_message(bytes, false);
  testing::takes_message(bytes, true);
  const bool opens =
      testing::open_record(bytes, tokenferry::record::Cipher::chacha20_poly1305).has_value();
  if (opens != (text == sample)) std::abort();
  return 0;
}
