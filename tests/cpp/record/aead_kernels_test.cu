#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "device/cuda/launcher.hpp"
#include "record/cpu/aead.hpp"
#include "record/cuda/block_aead.cuh"
#include "stand_in/stand_in.hpp"

// The GPU's ChaCha20-Poly1305, against OpenSSL and the edge cases of RFC 8439.
namespace tokenferry::record {
namespace {

using Words = std::array<std::uint32_t, 4>;

Words words_of(uint4 unit) { return {unit.x, unit.y, unit.z, unit.w}; }

template <class Arguments>
void run(void (*kernel)(Arguments), int threads, const Arguments& arguments) {
  const device::Launcher launcher(0);
  launcher.load(kernel);
  launcher.launch(kernel, {1, threads}, {}, arguments);
  stand_in::Gpu().synchronize();
}

struct AeadArguments {
  uint4 key[2];
  Binding binding;
  uint4* text;
  uint4* tag;
  bool encrypt;
};

__global__ void apply_aead(const __grid_constant__ AeadArguments arguments) {
  __shared__ BlockAead<kSegmentBytes> aead;
  if (threadIdx.x == 0) {
    aead.key[0] = arguments.key[0];
    aead.key[1] = arguments.key[1];
    aead.binding = arguments.binding;
  }
  __syncthreads();
  for (auto unit = threadIdx.x; unit < aead.text_units(); unit += kBlockThreads)
    aead.text[unit] = arguments.text[unit];
  aead.derive_mac_key();
  __syncthreads();
  arguments.encrypt ? aead.encrypt() : aead.decrypt();
  for (auto unit = threadIdx.x; unit < aead.text_units(); unit += kBlockThreads)
    arguments.text[unit] = aead.text[unit];
  if (aead.is_tag_warp()) *arguments.tag = aead.tag();
}

TEST(GpuRfc8439, ABlockMatchesOpenSslAtAllKindsOfLength) {
  std::mt19937 random(1);
  const auto fill = [&](void* data, std::size_t bytes) {
    std::generate_n(static_cast<std::uint8_t*>(data), bytes, std::ref(random));
  };
  // The bounds of a thread's run, of a warp's runs, and of the tail that the key's warp takes.
  std::vector<std::uint32_t> lengths{0,   1,   2,   27,  28,   29,   127,  128,  129,
                                     156, 157, 280, 281, 1436, 1437, 2045, 2047, 2048};
  for (int i = 0; i < 20; ++i) lengths.push_back(random() % kSegmentGroups);
  for (const std::uint32_t units : lengths) {
    stand_in::Vector<uint4> text(units + 1);  // The last is the tag.
    fill(text.data(), units * kUnit);
    const std::vector<uint4> plain(text.begin(), text.end() - 1);
    AeadArguments arguments{{}, {}, text.data(), &text.back(), true};
    std::array<std::uint32_t, 8> key{};
    fill(key.data(), sizeof key);
    std::memcpy(arguments.key, key.data(), sizeof key);
    fill(&arguments.binding, sizeof(Binding));
    arguments.binding.form.bytes = units * kUnit;

    std::vector<uint4> expected(units + 1);
    const Tag tag = Aead().seal(
        {key, nonce_of(arguments.binding.identity), std::as_bytes(std::span(&arguments.binding, 1)),
         std::as_bytes(std::span(plain))},
        reinterpret_cast<std::byte*>(expected.data()));
    std::memcpy(&expected.back(), &tag, sizeof tag);
    run(apply_aead, kBlockThreads, arguments);
    ASSERT_TRUE(std::ranges::equal(text, expected, {}, words_of, words_of)) << units;

    std::ranges::copy(plain, expected.begin());
    text.back() = {};
    arguments.encrypt = false;
    run(apply_aead, kBlockThreads, arguments);
    ASSERT_TRUE(std::ranges::equal(text, expected, {}, words_of, words_of)) << units;
  }
}

struct MacArguments {
  uint4 r;
  uint4 pad;
  const uint4* blocks;
  int count;
  uint4* tags;  // By words, and by limbs.
};

__global__ void evaluate_mac(const __grid_constant__ MacArguments arguments) {
  Accumulator by_words(arguments.r);
  Residue by_limbs{};
  for (int i = 0; i < arguments.count; ++i) {
    by_words.absorb(arguments.blocks[i]);
    by_limbs = (by_limbs + Residue::of(arguments.blocks[i], 1)) * Residue::of(arguments.r, 0);
  }
  arguments.tags[0] = (by_words.residue() * Residue{{1, 0, 0, 0, 0}}).finish(arguments.pad);
  arguments.tags[1] = by_limbs.finish(arguments.pad);
}

std::array<Words, 2> macs_of(uint4 r, uint4 pad, const stand_in::Vector<uint4>& blocks) {
  stand_in::Vector<uint4> tags(2);
  run(evaluate_mac, 1, {r, pad, blocks.data(), static_cast<int>(blocks.size()), tags.data()});
  return {words_of(tags[0]), words_of(tags[1])};
}

uint4 wide(std::uint32_t low, std::uint32_t rest) { return {low, rest, rest, rest}; }

TEST(GpuRfc8439, Poly1305ReducesTheEdgeCasesOfAppendixA3) {
  const auto expect = [](std::uint32_t r, uint4 pad, const stand_in::Vector<uint4>& blocks,
                         uint4 tag) {
    EXPECT_EQ(macs_of(wide(r, 0), pad, blocks), (std::array{words_of(tag), words_of(tag)}));
  };
  const uint4 ones = wide(~0U, ~0U);
  expect(2, {}, {ones}, wide(3, 0));
  expect(2, ones, {wide(2, 0)}, wide(3, 0));
  expect(1, {}, {ones, wide(0xfffffff0, ~0U), wide(0x11, 0)}, wide(5, 0));
  expect(1, {}, {ones, wide(0xfefefefb, 0xfefefefe), wide(0x01010101, 0x01010101)}, {});
  expect(2, {}, {wide(0xfffffffd, ~0U)}, wide(0xfffffffa, ~0U));
}

TEST(GpuRfc8439, NoCarryIsLostWithTheLargestKeyAndBlocks) {
  std::mt19937 random(2);
  for (int round = 0; round < 40; ++round) {
    stand_in::Vector<uint4> blocks(1 + round, wide(~0U, ~0U));
    for (uint4& block : blocks) {
      if (round % 2 == 1 && random() % 3 == 0) block = wide(random(), random() % 2 == 0 ? 0 : ~0U);
    }
    const auto [by_words, by_limbs] = macs_of(wide(0x0fffffff, 0x0ffffffc), wide(~0U, ~0U), blocks);
    ASSERT_EQ(by_words, by_limbs) << round;
  }
}

}  // namespace
}  // namespace tokenferry::record
