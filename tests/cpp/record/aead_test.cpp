#include "record/cpu/aead.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <random>
#include <string_view>

#include "record/cuda/block_aead.hpp"
#include "support/model_gpu.hpp"

namespace tokenferry::record {
namespace {

using Bytes = std::vector<std::byte>;
using TagBytes = std::array<std::uint8_t, 16>;

struct Sealed {
  Bytes text;
  TagBytes tag{};
  bool operator==(const Sealed&) const = default;
};

struct SealOne {
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kPhases = 2 + BlockAead::kPhases;
  using Shared = BlockAead;

  const Message* message;
  Sealed* out;

  void operator()(int phase, device::Position at, Shared& aead) const {
    if (phase == 0 && at.thread == 0) {
      std::ranges::fill(aead.units, Wide{});
      std::ranges::copy(message->key, aead.key);
      aead.nonce = message->nonce;
      aead.associated_bytes = message->associated.size();
      aead.text_bytes = message->text.size();
      std::ranges::copy(message->associated, reinterpret_cast<std::byte*>(aead.associated()));
      std::ranges::copy(message->text, reinterpret_cast<std::byte*>(aead.text()));
      aead.prepare();
    }
    if (phase == 1) aead.apply_key_stream(at.thread);
    if (phase > 1) aead.authenticate(phase - 2, at.thread);
    if (phase + 1 == kPhases && at.thread == 0) {
      const auto* text = reinterpret_cast<const std::byte*>(aead.text());
      *out = {{text, text + aead.text_bytes}, std::bit_cast<TagBytes>(aead.tag)};
    }
  }
};

Sealed by_kernel(const Message& message) {
  testing::ModelGpu gpu;
  Sealed sealed;
  testing::ModelLauncher(gpu).launch(SealOne{&message, &sealed}, 1, {});
  gpu.synchronize();
  return sealed;
}

Sealed by_openssl(const Message& message) {
  Sealed sealed{Bytes(message.text.size())};
  sealed.tag = std::bit_cast<TagBytes>(Aead().seal(message, sealed.text.data()));
  return sealed;
}

TEST(Rfc8439, BothMatchTheExampleOfSection282) {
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
  for (const Sealed& sealed : {by_kernel(message), by_openssl(message)}) {
    EXPECT_EQ(sealed.text.front(), std::byte{0xd3});
    EXPECT_EQ(sealed.text.back(), std::byte{0x16});
    EXPECT_EQ(sealed.tag, (TagBytes{0x1a, 0xe1, 0x0b, 0x59, 0x4f, 0x09, 0xe2, 0x6a, 0x7e, 0x90,
                                    0x2e, 0xcb, 0xd0, 0x60, 0x06, 0x91}));
  }
}

TEST(Rfc8439, Poly1305ReducesTheEdgeCasesOfAppendixA3) {
  const auto wide = [](std::uint32_t low, std::uint32_t rest) {
    return Wide{{low, rest, rest, rest}};
  };
  const auto expect = [&](std::uint32_t r, Wide pad, const std::vector<Wide>& blocks, Wide tag) {
    Residue sum{};
    for (const Wide block : blocks)
      sum = (sum + Residue::of(block, 1)) * Residue::of(wide(r, 0), 0);
    EXPECT_EQ(std::bit_cast<TagBytes>(sum.finish(pad)), std::bit_cast<TagBytes>(tag));
  };
  const Wide ones = wide(~0U, ~0U);
  expect(2, {}, {ones}, wide(3, 0));
  expect(2, ones, {wide(2, 0)}, wide(3, 0));
  expect(1, {}, {ones, wide(0xfffffff0, ~0U), wide(0x11, 0)}, wide(5, 0));
  expect(1, {}, {ones, wide(0xfefefefb, 0xfefefefe), wide(0x01010101, 0x01010101)}, {});
  expect(2, {}, {wide(0xfffffffd, ~0U)}, wide(0xfffffffa, ~0U));
}

TEST(Rfc8439, TheKernelMatchesOpenSslAtRandomLengths) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    std::array<std::uint32_t, 8> key{};
    std::ranges::generate(key, std::ref(random));
    Bytes associated(random() % (sizeof(Binding) + 1));
    Bytes text(round < 2 ? round * kSegmentBytes
                         : random() % (round % 2 == 0 ? 400 : kSegmentBytes));
    for (Bytes* bytes : {&associated, &text})
      std::ranges::generate(*bytes, [&] { return static_cast<std::byte>(random()); });
    Message message{key, {{key[3], key[1], ~key[2]}}, associated, text};
    const Sealed sealed = by_kernel(message);
    ASSERT_TRUE(sealed == by_openssl(message)) << text.size();

    Bytes opened(text.size());
    message.text = sealed.text;
    ASSERT_TRUE(Aead().open(message, std::bit_cast<Tag>(sealed.tag), opened.data()));
    ASSERT_EQ(opened, text);
  }
}

}  // namespace
}  // namespace tokenferry::record
