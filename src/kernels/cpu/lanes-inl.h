// Vector forms of numbers.h. Highway compiles this file once for each target.

#if defined(ATOLL_KERNELS_CPU_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATOLL_KERNELS_CPU_LANES_INL_H
#undef ATOLL_KERNELS_CPU_LANES_INL_H
#else
#define ATOLL_KERNELS_CPU_LANES_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "kernels/numbers.h"

HWY_BEFORE_NAMESPACE();
namespace libatoll::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
template <class T>
using Tag = hn::Rebind<T, FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<Tag<std::int32_t>>;

inline constexpr FloatTag kFloats;
inline constexpr Tag<std::int32_t> kInts;
inline constexpr Tag<std::uint32_t> kWords;
inline constexpr std::size_t kLanes = hn::MaxLanes(kFloats);
inline constexpr std::size_t kCacheLine = 64;

// Highway's emulation of float16 truncates, and knows no infinity.
inline constexpr bool kNativeHalf = HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128;

template <class D>
HWY_INLINE hn::Vec<D> load(D tag, const std::byte* array, std::size_t i) {
  return hn::LoadU(tag, reinterpret_cast<const hn::TFromD<D>*>(array) + i);
}

template <class D>
HWY_INLINE void store(hn::Vec<D> lanes, D tag, std::byte* array, std::size_t i) {
  hn::StoreU(lanes, tag, reinterpret_cast<hn::TFromD<D>*>(array) + i);
}

/// Elements `i` and on of an array of T, as floats.
template <class T>
HWY_INLINE Floats load_floats(const std::byte* array, std::size_t i) {
  if constexpr (std::is_same_v<T, float>) {
    return load(kFloats, array, i);
  } else if constexpr (std::is_same_v<T, BFloat>) {
    const auto words = hn::PromoteTo(kWords, load(Tag<std::uint16_t>(), array, i));
    return hn::BitCast(kFloats, hn::ShiftLeft<16>(words));
  } else if constexpr (std::is_same_v<T, Half> && kNativeHalf) {
    return hn::PromoteTo(kFloats, load(Tag<hwy::float16_t>(), array, i));
  } else {
    HWY_ALIGN float lanes[kLanes];
    for (std::size_t k = 0; k < kLanes; ++k) lanes[k] = widen(read<T>(array, i + k));
    return hn::Load(kFloats, lanes);
  }
}

// The nearest bfloat16 is in the upper half of each word. A NaN must have no low bits set.
HWY_INLINE hn::Vec<Tag<std::uint32_t>> round_to_bfloat(Floats x) {
  const auto bits = hn::BitCast(kWords, x);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
  return hn::Add(hn::Add(bits, odd), hn::Set(kWords, 0x7fff));
}

template <class T>
HWY_INLINE void store_floats(Floats x, std::byte* array, std::size_t i) {
  if constexpr (std::is_same_v<T, float>) {
    store(x, kFloats, array, i);
  } else if constexpr (std::is_same_v<T, BFloat>) {
    const Tag<std::uint16_t> tag;
    const Ints halves = hn::BitCast(kInts, hn::ShiftRight<16>(round_to_bfloat(x)));
    store(hn::DemoteTo(tag, halves), tag, array, i);
  } else if constexpr (std::is_same_v<T, Half> && kNativeHalf) {
    const Tag<hwy::float16_t> tag;
    store(hn::DemoteTo(tag, x), tag, array, i);
  } else {
    HWY_ALIGN float lanes[kLanes];
    hn::Store(x, kFloats, lanes);
    for (std::size_t k = 0; k < kLanes; ++k) write(narrow<T>(lanes[k]), array, i + k);
  }
}

/// What a parameter of type T holds after `x` is written to it.
template <class T>
HWY_INLINE Floats as_stored(Floats x) {
  if constexpr (std::is_same_v<T, BFloat>) {
    return hn::BitCast(kFloats, hn::And(round_to_bfloat(x), hn::Set(kWords, 0xffff0000)));
  } else if constexpr (std::is_same_v<T, Half>) {
    HWY_ALIGN std::byte halves[kLanes * sizeof(T)];
    store_floats<T>(x, halves, 0);
    return load_floats<T>(halves, 0);
  } else {
    return x;
  }
}

HWY_INLINE Ints raise_peaks(Ints peaks, Floats x) {
  return hn::Max(peaks, hn::And(hn::BitCast(kInts, x), hn::Set(kInts, 0x7fffffff)));
}

HWY_INLINE Magnitude peak_of(Ints peaks) { return hn::GetLane(hn::MaxOfLanes(kInts, peaks)); }

template <class D>
HWY_INLINE bool can_stream(D tag, const std::byte* to) {
  return reinterpret_cast<std::uintptr_t>(to) % (hn::Lanes(tag) * sizeof(hn::TFromD<D>)) == 0;
}

/// Copies whole vectors past the cache. hwy::FlushStream() must follow before another thread reads.
template <class D>
HWY_INLINE void stream(D tag, std::byte* to, const std::byte* from, std::size_t bytes) {
  using T = hn::TFromD<D>;
  const std::size_t count = bytes / sizeof(T);
#pragma GCC unroll 4
  for (std::size_t i = 0; i < count; i += hn::Lanes(tag)) {
    hn::Stream(load(tag, from, i), tag, reinterpret_cast<T*>(to) + i);
  }
}

}  // namespace libatoll::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
