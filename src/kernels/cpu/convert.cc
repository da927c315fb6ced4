#include "kernels/convert.h"

#include <cmath>
#include <limits>

#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/passes.h"
#include "kernels/cpu/targets.h"
#include "kernels/sparse.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/convert.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace libatoll::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr double kNotFinite = std::numeric_limits<double>::infinity();

// Reads up to a block of values, fills the rest with zeros, and returns their peak.
template <class T>
HWY_NOINLINE Magnitude load_block(const std::byte* from, std::size_t count, float* block) {
  HWY_ALIGN std::byte padded[kBlock * sizeof(T)];
  if (count < kBlock) {
    std::memset(padded, 0, sizeof padded);
    from = static_cast<std::byte*>(std::memcpy(padded, from, count * sizeof(T)));
  }
  Ints peaks = hn::Zero(kInts);
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kBlock; i += kLanes) {
    const Floats x = load_floats<T>(from, i);
    hn::Store(x, kFloats, block + i);
    peaks = raise_peaks(peaks, x);
  }
  return peak_of(peaks);
}

template <class T>
HWY_NOINLINE void store_block(const float* block, std::byte* to, std::size_t count) {
  HWY_ALIGN std::byte padded[kBlock * sizeof(T)];
  std::byte* const whole = count < kBlock ? padded : to;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kBlock; i += kLanes) {
    Floats x = hn::Load(kFloats, block + i);
    if constexpr (std::is_same_v<T, BFloat>) {
      x = hn::IfThenElse(hn::IsNaN(x), hn::Set(kFloats, from_bits(kQuietNaN)), x);
    }
    store_floats<T>(x, whole, i);
  }
  if (count < kBlock) std::memcpy(to, padded, count * sizeof(T));
}

auto loader(DType dtype) {
  return with_float_type(dtype, []<class T>(T) { return &load_block<T>; });
}
auto storer(DType dtype) {
  return with_float_type(dtype, []<class T>(T) { return &store_block<T>; });
}

void convert_floats(DType from_dtype, const std::byte* from, DType to_dtype, std::byte* to,
                    std::size_t count, float divisor) {
  const auto get = loader(from_dtype);
  const auto put = storer(to_dtype);
  HWY_ALIGN float block[kBlock];
  for (std::size_t first = 0; first < count; first += kBlock) {
    get(from + first * float_size(from_dtype), count - first, block);
    for (std::size_t i = 0; divisor != 1 && i < kBlock; i += kLanes) {
      const Floats quotient = hn::Div(hn::Load(kFloats, block + i), hn::Set(kFloats, divisor));
      hn::Store(quotient, kFloats, block + i);
    }
    put(block, to + first * float_size(to_dtype), count - first);
  }
}

// As integers, absolute values order as they do as floats, with infinity and NaN on top.
template <class Bits>
HWY_NOINLINE Bits peak_bits(const std::byte* values, std::size_t count) {
  constexpr Bits kMask = std::numeric_limits<Bits>::max();
  const hn::ScalableTag<Bits> tag;
  constexpr std::size_t kWidth = hn::MaxLanes(tag);
  const auto mask = hn::Set(tag, kMask);
  auto low = hn::Zero(tag);
  auto high = low;
  std::size_t i = 0;
  for (; i + 2 * kWidth <= count; i += 2 * kWidth) {
    low = hn::Max(low, hn::And(load(tag, values, i), mask));
    high = hn::Max(high, hn::And(load(tag, values, i + kWidth), mask));
  }
  HWY_ALIGN Bits lanes[kWidth];
  hn::Store(hn::Max(low, high), tag, lanes);
  Bits peak = *std::max_element(lanes, lanes + kWidth);
  for (; i < count; ++i) peak = std::max(peak, static_cast<Bits>(read<Bits>(values, i) & kMask));
  return peak;
}

double peak_of_values(DType dtype, const std::byte* values, std::size_t count) {
  double peak = 0;
  if (dtype == DType::float64) {
    peak = std::bit_cast<double>(peak_bits<std::int64_t>(values, count));
  } else if (dtype == DType::float32) {
    peak = std::bit_cast<float>(peak_bits<std::int32_t>(values, count));
  } else {
    const auto bits = static_cast<std::uint16_t>(peak_bits<std::int16_t>(values, count));
    peak = dtype == DType::float16 ? widen(Half{bits}) : widen(BFloat{bits});
  }
  return peak < kNotFinite ? peak : kNotFinite;
}

template <Compression kCodec>
HWY_NOINLINE void encode_as(const Segment values, const Chunk& chunk, std::byte* wire) {
  const auto get = loader(values.dtype);
  Packer<kCodec> packer({kCodec, chunk.first, chunk.end}, wire, values.first);
  for (std::size_t block = values.first; block < values.end(); ++block) {
    packer.add(get(values.data_at(block), values.count_from(block), packer.next()));
  }
  packer.finish();
}

template <Compression kCodec>
HWY_NOINLINE void decode_as(const Chunk& chunk, const std::byte* wire, const Segment values) {
  const auto put = storer(values.dtype);
  HWY_ALIGN float decoded[kBlock];
  for (std::size_t block = values.first; block < values.end(); ++block) {
    const Unpacker<kCodec> unpacker({kCodec, chunk.first, chunk.end}, wire, block);
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kBlock; i += kLanes)
      hn::Store(unpacker.at(i), kFloats, decoded + i);
    put(decoded, values.data_at(block), values.count_from(block));
  }
}

template <class T>
HWY_NOINLINE void stream_block(const float* block, std::byte* to, std::size_t count) {
  write_back<T>(block, to, count);
}

// The factor comes in two parts, since it may lie outside float32 where its products do not.
template <Compression kCodec>
HWY_NOINLINE bool displace_as(const float* start, std::array<float, 2> factors, const Chunk& chunk,
                              const std::byte* wire, const Segment to, bool past_cache) {
  const auto put = past_cache
                       ? with_float_type(to.dtype, []<class T>(T) { return &stream_block<T>; })
                       : storer(to.dtype);
  const Floats one = hn::Set(kFloats, factors[0]);
  const Floats other = hn::Set(kFloats, factors[1]);
  Ints peaks = hn::Zero(kInts);
  HWY_ALIGN float point[kBlock];
  for (std::size_t block = to.first; block < to.end(); ++block, start += kBlock) {
    const Unpacker<kCodec> unpacker({kCodec, chunk.first, chunk.end}, wire, block);
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kBlock; i += kLanes) {
      const Floats step = hn::Mul(hn::Mul(unpacker.at(i), one), other);
      const Floats x = hn::Add(hn::LoadU(kFloats, start + i), step);
      hn::Store(x, kFloats, point + i);
      peaks = raise_peaks(peaks, x);
    }
    put(point, to.data_at(block), to.count_from(block));
  }
  hwy::FlushStream();
  return peak_of(peaks) < kInfinite;
}

// A block whose squares leave the range of float32 is summed again in float64.
template <Compression kCodec>
HWY_NOINLINE double square_sum_as(const Chunk& where, const std::byte* wire) {
  const Chunk chunk{kCodec, where.first, where.end};
  double sum = 0;
  for (std::size_t block = chunk.first; block < chunk.end; ++block) {
    const Unpacker<kCodec> unpacker(chunk, wire, block);
    Floats even = hn::Zero(kFloats);
    Floats odd = even;
    Ints bits = hn::Zero(kInts);
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kBlock; i += 2 * kLanes) {
      const Floats x = unpacker.at(i);
      const Floats y = unpacker.at(i + kLanes);
      even = hn::MulAdd(x, x, even);
      odd = hn::MulAdd(y, y, odd);
      bits = hn::Or(bits, hn::BitCast(kInts, hn::Or(x, y)));
    }
    const float squares = hn::GetLane(hn::SumOfLanes(kFloats, hn::Add(even, odd)));
    if (HWY_LIKELY(squares > 0x1p-100F && squares < 0x1p127F)) {
      sum += squares;
    } else if (!hn::AllTrue(kInts, hn::Eq(hn::ShiftLeft<1>(bits), hn::Zero(kInts)))) {
      for (std::size_t i = 0; i < kBlock; ++i) {
        const double x = kernels::decode(chunk, wire, block, i);
        sum += x * x;
      }
    }
  }
  return sum;
}

}  // namespace
}  // namespace libatoll::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace libatoll::kernels::cpu::HWY_NAMESPACE {
namespace {

void encode_values(const Segment& values, const Chunk& chunk, std::byte* wire) {
  with_codec(chunk.codec,
             [&]<class Codec>(Codec) { encode_as<Codec::value>(values, chunk, wire); });
}

void decode_values(const Chunk& chunk, const std::byte* wire, const Segment& values) {
  with_codec(chunk.codec,
             [&]<class Codec>(Codec) { decode_as<Codec::value>(chunk, wire, values); });
}

bool displace_values(const float* start, std::array<float, 2> factors, const Chunk& chunk,
                     const std::byte* wire, const Segment& to, bool past_cache) {
  return with_codec(chunk.codec, [&]<class Codec>(Codec) {
    return displace_as<Codec::value>(start, factors, chunk, wire, to, past_cache);
  });
}

double square_sum_of(const Chunk& chunk, const std::byte* wire) {
  return with_codec(chunk.codec,
                    [&]<class Codec>(Codec) { return square_sum_as<Codec::value>(chunk, wire); });
}

}  // namespace
}  // namespace libatoll::kernels::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace libatoll::kernels {
namespace cpu {
namespace {

HWY_EXPORT(convert_floats);
HWY_EXPORT(peak_of_values);
HWY_EXPORT(encode_values);
HWY_EXPORT(decode_values);
HWY_EXPORT(displace_values);
HWY_EXPORT(square_sum_of);

}  // namespace
}  // namespace cpu

using namespace cpu;

void convert(DType from_dtype, const std::byte* from, DType to_dtype, std::byte* to,
             std::size_t count, double divisor) {
  const StandardFloats standard;
  if (from_dtype == DType::float64 && to_dtype == DType::float64) {
    for (std::size_t i = 0; i < count; ++i) write(read<double>(from, i) / divisor, to, i);
    return;
  }
  HWY_DYNAMIC_DISPATCH(convert_floats)
  (from_dtype, from, to_dtype, to, count, static_cast<float>(divisor));
}

double peak(DType dtype, const std::byte* values, std::size_t count) {
  const StandardFloats standard;
  return HWY_DYNAMIC_DISPATCH(peak_of_values)(dtype, values, count);
}

void encode(const Segment& values, const Chunk& chunk, std::byte* wire) {
  const StandardFloats standard;
  HWY_DYNAMIC_DISPATCH(encode_values)(values, chunk, wire);
}

void decode(const Chunk& chunk, const std::byte* wire, const Segment& values) {
  const StandardFloats standard;
  for_each_dense(chunk, wire, values, [](const Chunk& dense, auto* bytes, const Segment& part) {
    HWY_DYNAMIC_DISPATCH(decode_values)(dense, bytes, part);
  });
}

bool displace(const float* start, double factor, const Chunk& chunk, const std::byte* wire,
              const Segment& to, bool past_cache) {
  const StandardFloats standard;
  std::array factors{static_cast<float>(factor), 1.0F};
  if (!std::isnormal(factors[0])) {
    const double root = std::sqrt(std::abs(factor));
    factors = {static_cast<float>(std::copysign(root, factor)), static_cast<float>(root)};
  }
  bool finite = true;
  for_each_dense(chunk, wire, to, [&](const Chunk& dense, auto* bytes, const Segment& part) {
    const float* const from = start + (part.first - to.first) * kBlock;
    finite &= HWY_DYNAMIC_DISPATCH(displace_values)(from, factors, dense, bytes, part, past_cache);
  });
  return finite;
}

double square_sum(const Chunk& chunk, const std::byte* wire) {
  const StandardFloats standard;
  double sum = 0;
  for_each_dense(chunk, wire, chunk.first, chunk.end, [&](const Chunk& dense, auto* bytes) {
    sum += HWY_DYNAMIC_DISPATCH(square_sum_of)(dense, bytes);
  });
  return sum;
}

void combine(std::span<const std::byte* const> inputs, std::span<const float> weights,
             const Chunk& chunk, std::byte* wire) {
  const StandardFloats standard;
  if (chunk.codec == Compression::topk) return sparse::combine(inputs, weights, chunk, wire);
  passes().combine(inputs, weights, chunk, chunk.first, chunk.end, wire);
}

}  // namespace libatoll::kernels
#endif
