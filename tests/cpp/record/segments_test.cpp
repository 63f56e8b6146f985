#include "record/cpu/segments.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <random>
#include <thread>

#include <gtest/gtest.h>

#include "core/floats.hpp"

namespace tokenferry::record {
namespace {

using device::Stores;
using Halfwords = std::vector<std::uint16_t>;
using Body = std::vector<std::uint8_t>;

/// Normal values, of which one in `rare` is any bit pattern.
Halfwords segment_values(std::size_t count, unsigned rare, std::mt19937& random) {
  std::normal_distribution<float> normal(0, 1);
  Halfwords values(count);
  for (auto& value : values) {
    const float common = normal(random);
    value = rare > 0 && random() % rare == 0
                ? random()
                : narrow<BFloat16>(common + (common < 0 ? -1e-4F : 1e-4F)).bits;
  }
  return values;
}

/// A packed body, value by value as docs/reference/formats.md says. Escapes past the list are 0.
Halfwords by_the_format(const Body& body, Form form, std::uint32_t count) {
  const Packed packed{count, form};
  const std::uint32_t room = packed.escape_bytes();
  const std::uint8_t* list = &body[packed.escapes_at()];
  Halfwords values(count);
  for (std::uint32_t i = 0, j = 0; i < count; ++i) {
    std::uint32_t code = 0;
    for (std::uint32_t p = 0; p < 3; ++p)
      code |= ((body[packed.plane_at(p) + (i / 8)] >> (i % 8)) & 1U) << p;
    std::uint32_t exponent = code < kEscape ? form.base + code : 0;
    if (code == kEscape && form.mode == Mode::byte_escapes && j < room) exponent = list[j];
    if (code == kEscape && form.mode == Mode::nibble_escapes && j < 2 * room)
      exponent = packed.exponent_for(j < room ? list[j] & 15U : list[j - room] >> 4U);
    j += code == kEscape ? 1 : 0;
    const std::uint32_t rest = body[packed.mantissas_at() + i];
    values[i] = ((rest & 128U) << 8U) | (exponent << 7U) | (rest & 127U);
  }
  return values;
}

std::vector<record::Run> cut_into(Halfwords& values, std::size_t run_bytes) {
  std::vector<record::Run> runs;
  for (auto rest = std::as_writable_bytes(std::span(values)); !rest.empty();) {
    runs.push_back({rest.data(), static_cast<std::uint32_t>(std::min(run_bytes, rest.size()))});
    rest = rest.subspan(runs.back().bytes);
  }
  return runs;
}

std::unique_ptr<Packer> packer_of(const CodecLoops& loops) {
  return std::make_unique<Packer>(loops, device::supported_vectors().front());
}

TEST(Codec, EveryInstructionSetFollowsTheFormatInRunsOfAnySize) {
  std::mt19937 random(1);
  for (int round = 0; round < 45; ++round) {
    const std::uint32_t count = std::array{16384U, 128U, 4224U}[round % 3];
    Halfwords values = segment_values(count, std::array{0U, 400U, 16U}[round / 3 % 3], random);
    const std::size_t run_bytes = std::array{32768, 128, 1152, 64, 6}[round / 9];
    std::vector<Body> bodies;
    for (const CodecLoops& loops : supported_codec_loops()) {
      SCOPED_TRACE(std::string(loops.name) + ", round " + std::to_string(round));
      const auto packer = packer_of(loops);
      const Form form = packer->measure(cut_into(values, run_bytes));
      ASSERT_NE(form.mode, Mode::raw);
      Body& body = bodies.emplace_back(form.bytes, 0xee);
      packer->pack(cut_into(values, run_bytes), form, body.data());
      ASSERT_TRUE(body == bodies.front());
      ASSERT_TRUE(by_the_format(body, form, count) == values);

      // At every alignment that streaming stores meet, and without the first run.
      for (const std::size_t shift : {0, 8, 16, 24}) {
        Halfwords got(count + 32, 0xabcd);
        Halfwords expected = got;
        auto runs = cut_into(values, run_bytes);
        for (auto& run : runs) {
          const auto at = reinterpret_cast<std::uint16_t*>(run.address) - values.data();
          const bool wanted = at > 0 || runs.size() == 1;
          if (wanted) std::memcpy(&expected[shift + at], run.address, run.bytes);
          run.address = wanted ? reinterpret_cast<std::byte*>(&got[shift + at]) : nullptr;
        }
        packer->unpack(body.data(), form, runs, Stores::streaming);
        ASSERT_TRUE(got == expected);
      }
    }
  }
}

TEST(Codec, AnyBodyGivesItsOwnValuesAndNoneOfAnEarlierOne) {
  for (const CodecLoops& loops : supported_codec_loops()) {
    std::mt19937 random(2);
    const auto packer = packer_of(loops);
    for (int round = 0; round < 40; ++round) {
      constexpr std::uint32_t kCount = kSegmentBytes / 2;
      const std::uint32_t room = round < 2 ? 10224 : kUnit * (random() % 200);
      const Form form{0,
                      Packed{kCount, {}}.escapes_at() + room,
                      round % 2 == 0 ? Mode::nibble_escapes : Mode::byte_escapes,
                      static_cast<std::uint8_t>(random() % 250),
                      static_cast<std::uint8_t>(random()),
                      {}};
      ASSERT_TRUE(sound(form, kSegmentBytes, form.bytes));
      Body body(form.bytes + 1);
      std::ranges::generate(body, std::ref(random));
      if (round % 4 < 2) std::fill_n(body.begin(), 3 * kCount / 8, 0xff);  // Only escapes.
      Halfwords got(kCount);
      packer->unpack(body.data(), form, cut_into(got, 4096), Stores::cached);
      ASSERT_TRUE(got == by_the_format(body, form, kCount)) << loops.name << ", round " << round;
    }
  }
}

TEST(Codec, ValuesThatChangeAfterTheyAreMeasuredStayWithinTheirBody) {
  std::mt19937 random(3);
  for (const CodecLoops& loops : supported_codec_loops()) {
    Halfwords values = segment_values(kSegmentBytes / 2, 0, random);
    const auto packer = packer_of(loops);
    const Form form = packer->measure(cut_into(values, kSegmentBytes));
    std::ranges::fill(values, 0);
    Body body(kSegmentBytes, 0xee);
    packer->pack(cut_into(values, kSegmentBytes), form, body.data());
    EXPECT_EQ(std::count(body.begin() + form.bytes, body.end(), 0xee), kSegmentBytes - form.bytes);
  }
}

/// Stands for another process, whose accesses no sanitizer sees.
[[gnu::no_sanitize("thread")]] void flip_until(const std::atomic<bool>& stop, std::byte* byte) {
  auto* shared = reinterpret_cast<volatile std::uint8_t*>(byte);
  while (!stop) *shared = *shared ^ 1U;
}

TEST(Segments, ARecordThatChangesMeanwhileGivesItsValuesOrNothing) {
  std::mt19937 random(4);
  Halfwords values = segment_values(kSegmentBytes / 2, 0, random);
  const auto segments = std::make_unique<Segments>();
  Form form = segments->measure(cut_into(values, kSegmentBytes));
  SealContext context{};
  Header& header = context.identity.header;
  header.record_bytes = arrange(&form, 1);
  std::vector<std::byte> stored(header.record_bytes);
  std::atomic<bool> stop = false;
  const std::jthread other(flip_until, std::cref(stop), &stored[stored.size() / 2]);
  const Halfwords untouched(values.size(), 0xabcd);
  for (; header.serial < 300 && !HasFailure(); ++header.serial) {
    header.cipher = header.serial % 2 == 0 ? Cipher::aes256_gcm : Cipher::chacha20_poly1305;
    segments->write(context, 0, form, cut_into(values, kSegmentBytes), stored.data());
    Halfwords got = untouched;
    const bool opened = segments->read(context, 0, cut_into(got, 4096), stored.data());
    EXPECT_TRUE(got == (opened ? values : untouched));
  }
  stop = true;
}

}  // namespace
}  // namespace tokenferry::record
