#include "device/cpu/vectors.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "core/int8.hpp"
#include "support/elements.hpp"

namespace tokenferry::device {
namespace {

using Bytes = std::vector<std::byte>;

Bytes random_bytes(std::mt19937& random, std::int64_t count) {
  Bytes bytes(count);
  std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
  return bytes;
}

class EachVectorSet : public ::testing::TestWithParam<Vectors> {
 protected:
  std::mt19937 random_{1};
  int below(int limit) { return static_cast<int>(random_() % limit); }
  Stores any_stores() { return below(2) == 0 ? Stores::cached : Stores::streaming; }
};

TEST_P(EachVectorSet, CopiesToEachTargetAndNowhereElse) {
  for (int round = 0; round < 500; ++round) {
    const int bytes = 1 + below(3000);
    const Bytes from = random_bytes(random_, bytes);
    Bytes out = random_bytes(random_, 13'000);
    Bytes expected = out;
    const std::ptrdiff_t step = round % 2 == 0 ? 3200 : 3201;
    std::vector<std::byte*> to(1 + below(4));
    for (std::ptrdiff_t i = 0, at = below(64); i < std::ssize(to); ++i, at += step) {
      to[i] = &out[at];
      std::ranges::copy(from, &expected[at]);
    }
    GetParam().copy({from.data(), to.data(), static_cast<int>(to.size()), bytes, from.data()},
                    any_stores());
    GetParam().fence();
    ASSERT_EQ(out, expected);
  }
}

TEST_P(EachVectorSet, SumsAnyBitPatternsAsScalarCodeDoes) {
  for (int round = 0; round < 600; ++round) {
    const DType dtype = std::array{kBFloat16, kFloat16, kFloat32}[round % 3];
    const int length = 1 + below(700);
    const std::int64_t bytes = length * dtype.bytes();
    std::vector<Bytes> rows(below(6));
    std::vector<const std::byte*> pointers;
    std::vector<float> weights;
    for (auto& row : rows) {
      row = random_bytes(random_, bytes);
      pointers.push_back(row.data());
      weights.push_back(std::normal_distribution<float>()(random_));
    }
    alignas(64) std::array<std::byte, 4096> out{};
    std::byte* to = &out[std::size_t{4} * below(2)];
    const int count = static_cast<int>(rows.size());
    GetParam().sum(dtype,
                   {pointers.data(), weights.data(), count, to, bytes, pointers.data(), count},
                   any_stores());
    GetParam().fence();
    for (int i = 0; i < length; ++i) {
      float sum = 0;
      for (int r = 0; r < count; ++r)
        sum = add_product(sum, weights[r], testing::read_element(dtype, pointers[r], i));
      const float got = testing::read_element(dtype, to, i);
      ASSERT_TRUE(std::isnan(sum) ? std::isnan(got) : got == testing::rounded(dtype, sum)) << round;
    }
    ASSERT_EQ(to[bytes], std::byte{0});
  }
}

TEST_P(EachVectorSet, QuantisesEveryBitPatternAsScalarCodeDoes) {
  for (const DType dtype : {kBFloat16, kFloat16, kFloat32}) {
    // Neighbouring patterns share a run, and then random ones do.
    Bytes row = random_bytes(random_, ((1 << 16) + 3001) * 4);
    for (int bits = 0; bits < 1 << 16; ++bits) std::memcpy(&row[(2 * bits) + 64], &bits, 2);
    const std::int64_t count = std::ssize(row) / dtype.bytes();
    Bytes codes(count);
    std::vector<float> scales(divide_up(count, kScaledRun));
    const auto scale_of = +[](std::uint32_t largest) { return fp8_scale(largest, false); };
    GetParam().quantise(dtype, {row.data(), count, codes.data(), scales.data(), scale_of});
    std::uint32_t largest = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      const float value = testing::read_element(dtype, row.data(), i);
      const float scale = scales[i / kScaledRun];
      ASSERT_EQ(codes[i], std::byte{narrow_to_fp8(value / scale)}) << i;
      largest = std::max(i % kScaledRun == 0 ? 0 : largest, magnitude(value));
      if ((i + 1) % kScaledRun == 0 || i + 1 == count) {
        ASSERT_EQ(scale, scale_of(largest));
      }
    }
  }
}

TEST_P(EachVectorSet, QuantisesToInt8AsScalarCodeDoes) {
  for (const DType dtype : {kBFloat16, kFloat16, kFloat32}) {
    for (std::int64_t count = 1; count < 400; count += 3) {
      const Bytes row = random_bytes(random_, count * dtype.bytes());
      Bytes codes(count);
      float scale = 0;
      GetParam().quantise_to_int8(dtype, {row.data(), count, codes.data(), &scale, int8_scale});
      std::uint32_t largest = 0;
      for (std::int64_t i = 0; i < count; ++i) {
        const float value = testing::read_element(dtype, row.data(), i);
        ASSERT_EQ(codes[i], std::byte{narrow_to_int8(value / scale)}) << i;
        largest = std::max(largest, magnitude(value));
      }
      ASSERT_EQ(scale, int8_scale(largest));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Vectors, EachVectorSet, ::testing::ValuesIn(supported_vectors()),
                         [](const auto& set) { return std::string(set.param.name); });

}  // namespace
}  // namespace tokenferry::device
