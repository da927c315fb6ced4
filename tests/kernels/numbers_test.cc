#include "kernels/numbers.h"

#include <gtest/gtest.h>

#include <cmath>

namespace libatoll::kernels {
namespace {

// Walks every finite value by the format's definition, and the boundary above each.
template <class T>
void expect_ieee_rounding(int fraction_bits, int bias, DType dtype) {
  const auto value_of = [&](int bits) {
    const int exponent = bits >> fraction_bits;
    const int digits = (bits & ((1 << fraction_bits) - 1)) | (exponent > 0) << fraction_bits;
    return std::ldexp(digits, std::max(exponent, 1) - bias - fraction_bits);
  };
  const int infinity = (2 * bias + 1) << fraction_bits;
  float middle = 0;
  for (int bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(value_of(bits));
    ASSERT_EQ(widen(T{static_cast<std::uint16_t>(bits)}), value);
    ASSERT_EQ(to_bits(widen(T{static_cast<std::uint16_t>(bits | 0x8000)})), to_bits(-value));
    ASSERT_EQ(narrow<T>(value).bits, bits);
    ASSERT_EQ(narrow<T>(-value).bits, bits | 0x8000);
    middle = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    ASSERT_EQ(narrow<T>(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(narrow<T>(middle).bits, bits + bits % 2);
    ASSERT_EQ(narrow<T>(std::nextafter(middle, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(limit_of(dtype), to_bits(middle));
  EXPECT_EQ(widen(narrow<T>(-INFINITY)), -INFINITY);
  for (const std::uint32_t nan : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(widen(narrow<T>(from_bits(nan)))));
  }
}

TEST(Numbers, Float16RoundsToNearestEven) { expect_ieee_rounding<Half>(10, 15, DType::float16); }

TEST(Numbers, BFloat16RoundsToNearestEven) {
  expect_ieee_rounding<BFloat>(7, 127, DType::bfloat16);
}

}  // namespace
}  // namespace libatoll::kernels
