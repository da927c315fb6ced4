#pragma once

// Scalar formulas, here and in codec.h, fingerprint.h, fold.h and step.h, are constexpr so that
// CUDA code can call them too. They define the bits that vector code must reproduce.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "atoll/tensor.h"

namespace libatoll::kernels {

static_assert(std::endian::native == std::endian::little, "The wire format is little-endian");

struct Half {
  std::uint16_t bits;
};
struct BFloat {
  std::uint16_t bits;
};

constexpr std::uint32_t to_bits(float x) { return std::bit_cast<std::uint32_t>(x); }
constexpr float from_bits(std::uint32_t bits) { return std::bit_cast<float>(bits); }

/// The bits of an absolute value. They order as the values do, with infinity and then NaN on top,
/// so one integer maximum finds the peak of an array and tells whether it is finite.
using Magnitude = std::uint32_t;
inline constexpr Magnitude kInfinite = 0x7f800000;
inline constexpr Magnitude kQuietNaN = 0x7fc00000;
inline constexpr Magnitude kLargestBFloat = 0x7f7f0000;

constexpr Magnitude magnitude(float x) { return to_bits(x) & 0x7fffffff; }
constexpr Magnitude larger(Magnitude a, Magnitude b) { return a < b ? b : a; }

template <class T>
constexpr T clamp_to(T x, T limit) {
  return x > limit ? limit : x < -limit ? -limit : x;
}

constexpr float widen(float x) { return x; }
constexpr float widen(double x) { return static_cast<float>(x); }
constexpr float widen(BFloat x) { return from_bits(std::uint32_t{x.bits} << 16); }
constexpr float widen(Half x) {
  const std::uint32_t sign = (x.bits & 0x8000U) << 16;
  const std::uint32_t rest = x.bits & 0x7fffU;
  if (rest >= 0x7c00) return from_bits(sign | kInfinite | rest << 13);
  if (rest >= 0x0400) return from_bits(sign | ((rest << 13) + (112U << 23)));
  return from_bits(sign | to_bits(static_cast<float>(rest) * 0x1p-24F));
}

/// Rounds to the nearest value, ties to even. A NaN stays one, with whatever payload.
template <class T>
constexpr T narrow(float x) {
  const Magnitude size = magnitude(x);
  if constexpr (std::is_same_v<T, BFloat>) {
    if (size > kInfinite) return {0x7fc0};
    return {static_cast<std::uint16_t>((to_bits(x) + 0x7fff + (size >> 16 & 1)) >> 16)};
  } else if constexpr (std::is_same_v<T, Half>) {
    if (size > kInfinite) return {0x7e00};
    std::uint32_t rest = 0x7c00;
    if (size < to_bits(0x1p-14F)) {
      // Floats next to 0.5 are spaced as subnormal halves are, so the addition does the rounding.
      rest = to_bits(from_bits(size) + 0.5F) - to_bits(0.5F);
    } else if (size < to_bits(65520.0F)) {
      rest = (size - (112U << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    }
    return {static_cast<std::uint16_t>((to_bits(x) >> 16 & 0x8000) | rest)};
  } else {
    return x;
  }
}

/// The smallest magnitude that is not finite in a parameter of this type.
constexpr Magnitude limit_of(DType dtype) {
  if (dtype == DType::float16) return to_bits(65520.0F);
  return dtype == DType::bfloat16 ? kLargestBFloat + 0x8000 : kInfinite;
}

/// Element `i` of an array of any alignment.
template <class T>
constexpr T read(const std::byte* array, std::size_t i = 0) {
  T value;
  std::memcpy(&value, array + i * sizeof(T), sizeof(T));
  return value;
}

template <class T>
constexpr void write(T value, std::byte* array, std::size_t i = 0) {
  std::memcpy(array + i * sizeof(T), &value, sizeof(T));
}

/// Calls `visit` with a value of the type that stores a floating dtype.
template <class Visit>
[[gnu::always_inline]] constexpr auto with_float_type(DType dtype, Visit visit) {
  if (dtype == DType::float32) return visit(float{});
  if (dtype == DType::bfloat16) return visit(BFloat{});
  if (dtype == DType::float16) return visit(Half{});
  return visit(double{});
}

constexpr std::size_t float_size(DType dtype) {
  return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
}

}  // namespace libatoll::kernels
