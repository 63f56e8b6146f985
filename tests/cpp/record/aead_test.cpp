#include "record/cpu/aead.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <string_view>

namespace tokenferry::record {
namespace {

using Bytes = std::vector<std::byte>;
using TagBytes = std::array<std::uint8_t, 16>;

struct Sealed {
  Bytes text;
  TagBytes tag{};
};

Sealed by_openssl(const Message& message) {
  Sealed sealed{Bytes(message.text.size())};
  sealed.tag = std::bit_cast<TagBytes>(Aead().seal(message, sealed.text.data()));
  return sealed;
}

TEST(Rfc8439, OpenSslMatchesTheExampleOfSection282) {
  std::array<std::uint32_t, 8> key{};
  for (std::uint32_t i = 0; i < 8; ++i) key[i] = 0x83828180 + (i * 0x04040404);
  const std::array<std::uint32_t, 3> associated{0x53525150, 0xc3c2c1c0, 0xc7c6c5c4};
  const std::string_view text =
      "Ladies and Gentlemen of the class of '99: If I could offer you only one tip for the future, "
      "sunscreen would be it.";
  const Message message{key,
                        {{7, 0x43424140, 0x47464544}},
                        std::as_bytes(std::span(associated)),
                        std::as_bytes(std::span(text))};
  const Sealed sealed = by_openssl(message);
  EXPECT_EQ(sealed.text.front(), std::byte{0xd3});
  EXPECT_EQ(sealed.text.back(), std::byte{0x16});
  EXPECT_EQ(sealed.tag, (TagBytes{0x1a, 0xe1, 0x0b, 0x59, 0x4f, 0x09, 0xe2, 0x6a, 0x7e, 0x90, 0x2e,
                                  0xcb, 0xd0, 0x60, 0x06, 0x91}));

  Bytes opened(text.size());
  const Message stored{message.key, message.nonce, message.associated, sealed.text};
  EXPECT_TRUE(Aead().open(stored, std::bit_cast<Tag>(sealed.tag), opened.data()));
  EXPECT_TRUE(std::ranges::equal(opened, message.text));
}

}  // namespace
}  // namespace tokenferry::record
