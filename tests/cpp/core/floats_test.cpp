#include "core/floats.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace tokenferry {
namespace {

/// Each value survives, and the points between neighbours round to the nearer, or the even, one.
template <class Half>
void check_every_value(std::uint16_t infinity) {
  for (const unsigned sign : {0U, 0x8000U}) {
    for (unsigned magnitude = 0; magnitude < infinity; ++magnitude) {
      const auto bits = static_cast<std::uint16_t>(sign | magnitude);
      const auto next = static_cast<std::uint16_t>(bits + 1);
      const float low = widen(Half{bits});
      ASSERT_EQ(narrow<Half>(low).bits, bits);
      // Past the largest value, the next would be one more step away.
      const float step = magnitude + 1 < infinity
                             ? widen(Half{next}) - low
                             : low - widen(Half{static_cast<std::uint16_t>(bits - 1)});
      const float middle = low + (step / 2);
      ASSERT_EQ(narrow<Half>(middle).bits, bits % 2 == 0 ? bits : next);
      ASSERT_EQ(narrow<Half>(std::nextafter(middle, low)).bits, bits);
      ASSERT_EQ(narrow<Half>(std::nextafter(middle, middle * INFINITY)).bits, next);
    }
  }
  EXPECT_EQ(widen(Half{infinity}), INFINITY);
  EXPECT_EQ(narrow<Half>(INFINITY).bits, infinity);
  EXPECT_TRUE(std::isnan(widen(narrow<Half>(same_bits<float>(0xffffffffU)))));
}

TEST(Floats, BFloat16RoundsToNearestEven) {
  check_every_value<BFloat16>(0x7f80);
  EXPECT_EQ(widen(BFloat16{0xc020}), -2.5F);
}

TEST(Floats, Float16RoundsToNearestEven) {
  check_every_value<Float16>(0x7c00);
  EXPECT_EQ(widen(Float16{0x7bff}), 65504.0F);
  EXPECT_EQ(widen(Float16{0x0001}), 0x1p-24F);
}

}  // namespace
}  // namespace tokenferry
