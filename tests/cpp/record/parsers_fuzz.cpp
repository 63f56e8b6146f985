// A libFuzzer target for the record, the message, a peer's routing and the key file: see `make
// fuzz`.
#include "support/parsers.hpp"

#include <cstdlib>

#include "support/peer_routing.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  namespace testing = tokenferry::testing;
  static const std::string first = testing::sample_file("record-v1.bin");
  static const std::string second = testing::sample_file("record-v2.bin");
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  const auto bytes = std::as_bytes(std::span(text));
  testing::parses_as_keys(text);
  testing::PeerRouting::accepts(bytes);
  // As edits to a sound routing, which random bytes would seldom come near.
  auto words = testing::PeerRouting::sample();
  for (std::size_t at = 1; at < size; at += 2) words[data[at - 1] % words.size()] = data[at] - 2;
  testing::PeerRouting::accepts(std::as_bytes(std::span(words)));
  testing::unpacks(bytes);
  testing::takes_message(bytes, false);
  testing::takes_message(bytes, true);
  const bool opens =
      testing::open_record(bytes, tokenferry::record::Cipher::chacha20_poly1305).has_value();
  if (opens != (text == first || text == second)) std::abort();
  return 0;
}
