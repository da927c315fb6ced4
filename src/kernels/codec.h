#pragma once

// The wire format of updates. docs/kernels.md describes it.

#include "kernels/numbers.h"
#include "kernels/replica.h"

namespace libatoll::kernels {

/// The values that share a scale. A block never spans two parameters.
inline constexpr std::size_t kBlock = 128;
/// The blocks that topk picks among, and that one group of GPU threads takes.
inline constexpr std::size_t kTile = 32;
/// A chunk of topk has room for a head of this size, and for whole tiles of int8. See sparse.h.
inline constexpr std::size_t kHeadBytes = 128;

/// The largest whole number that a codec writes, or 0 if its values are floating.
constexpr float top_level(Compression codec) {
  return codec == Compression::int8 ? 127.0F : codec == Compression::int4 ? 7.0F : 0.0F;
}
constexpr bool is_scaled(Compression codec) {
  return codec == Compression::fp16 || top_level(codec) > 0;
}
/// Of a block, without its scale.
constexpr std::size_t values_bytes(Compression codec) {
  using enum Compression;
  return kBlock * (codec == none ? 32 : codec == int8 ? 8 : codec == int4 ? 4 : 16) / 8;
}
constexpr std::size_t block_bytes(Compression codec) {
  return values_bytes(codec) + (is_scaled(codec) ? sizeof(float) : 0);
}
/// Whole tiles, so that chunks laid end to end each start on a cache line.
constexpr std::size_t blocks_per_chunk(Compression codec) {
  return kMaxChunkBytes / block_bytes(codec == Compression::topk ? Compression::int8 : codec) /
         kTile * kTile;
}

/// Blocks `first` to `end` of the model on the wire: all their values, then all their scales.
struct Chunk {
  Compression codec;
  std::size_t first;
  std::size_t end;

  /// Chunk `index` of a model of `blocks` blocks.
  static constexpr Chunk at(std::size_t index, Compression codec, std::size_t blocks) {
    const std::size_t first = index * blocks_per_chunk(codec);
    const std::size_t end = first + blocks_per_chunk(codec);
    return {codec, first, end < blocks ? end : blocks};
  }

  constexpr std::size_t tiles() const { return (end - first + kTile - 1) / kTile; }
  constexpr std::size_t bytes() const {
    if (codec != Compression::topk) return (end - first) * block_bytes(codec);
    return kHeadBytes + tiles() * kTile * block_bytes(Compression::int8);
  }
  /// Where it starts when all chunks are laid end to end.
  constexpr std::size_t offset() const {
    if (codec != Compression::topk) return first * block_bytes(codec);
    return first / blocks_per_chunk(codec) * kMaxChunkBytes;
  }
  constexpr std::size_t values_at(std::size_t block) const {
    return (block - first) * values_bytes(codec);
  }
  constexpr std::size_t scale_at(std::size_t block) const {
    return values_at(end) + (block - first) * sizeof(float);
  }
};

/// Lossy codecs saturate here, so that rounding never makes a finite value infinite.
constexpr Magnitude ceiling_of(Compression codec) {
  return codec == Compression::none ? kInfinite - 1 : kLargestBFloat;
}

/// A value travels as round(value * boost * inverse), and is read back as that times `scale`.
struct Scale {
  float scale = 1;
  float boost = 1;  ///< Keeps `inverse` finite when the scale is subnormal.
  float inverse = 1;
};

/// `peak` is at most the codec's ceiling.
constexpr Scale scale_for(Compression codec, Magnitude peak) {
  if (codec == Compression::fp16) {
    // A power of two that puts the peak in [2^14, 2^15).
    const std::uint32_t exponent = larger(peak >> 23, 15) - 14;
    return {from_bits(exponent << 23), 1, from_bits((254 - exponent) << 23)};
  }
  if (top_level(codec) == 0) return {};
  if (peak == 0) return {0, 1, 0};
  float scale = from_bits(peak) / top_level(codec);
  if (scale >= 0x1p-126F) return {scale, 1, 1 / scale};
  if (scale * top_level(codec) < from_bits(peak)) scale = from_bits(to_bits(scale) + 1);
  return {scale, 0x1p64F, 1 / (scale * 0x1p64F)};
}

/// Adding this to a small float leaves the nearest integer, ties to even, in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

constexpr std::int8_t quantize(float x, const Scale& scale) {
  return static_cast<std::int8_t>(to_bits(x * scale.boost * scale.inverse + kRounder));
}

/// With int4, byte `i` of a block holds value `i` in its low bits and this much further on in its
/// high bits, so that a vector of bytes gives two vectors of values with no shuffle.
inline constexpr std::size_t kHalfBlock = kBlock / 2;

/// Four bits of a word, in two's complement.
constexpr int nibble(std::uint32_t word, std::size_t index) {
  return static_cast<std::int32_t>(word << (28 - 4 * index)) >> 28;
}

/// A bound on the decoded values of a block whose values had this peak before they were rounded.
constexpr Magnitude rounded_peak(Magnitude peak) { return magnitude(2 * from_bits(peak)); }

/// Value `i` of a block, unless the codec is topk. Any bytes decode to something.
constexpr float decode(const Chunk& chunk, const std::byte* wire, std::size_t block,
                       std::size_t i) {
  const std::byte* values = wire + chunk.values_at(block);
  if (chunk.codec == Compression::none) return read<float>(values, i);
  if (chunk.codec == Compression::bf16) return widen(read<BFloat>(values, i));
  const auto scale = read<float>(wire + chunk.scale_at(block));
  if (chunk.codec == Compression::fp16) return widen(read<Half>(values, i)) * scale;
  if (chunk.codec == Compression::int8)
    return static_cast<float>(read<std::int8_t>(values, i)) * scale;
  return static_cast<float>(nibble(read<std::uint8_t>(values, i % kHalfBlock), i / kHalfBlock)) *
         scale;
}

/// A block that holds NaN or infinity travels as this word in place of every four bytes of its
/// values, and as a NaN scale. It decodes to NaN, and has the same bits on every processor.
inline constexpr std::uint32_t kPoison = 0x7fc07fc0;

constexpr float saturate_sum(double sum) {
  if (!(sum < 0x1p1000 && sum > -0x1p1000)) return from_bits(kQuietNaN);
  return static_cast<float>(clamp_to<double>(sum, from_bits(kInfinite - 1)));
}

/// Stands in for a weighted sum that was not finite in float32. Weights that add up to one only
/// after rounding can carry finite values past the largest float; this saturates instead.
constexpr float wide_weighted_sum(const Chunk& chunk, std::span<const std::byte* const> updates,
                                  const float* weights, std::size_t block, std::size_t i) {
  double sum = 0;
  for (std::size_t k = 0; k < updates.size(); ++k) {
    sum += double{weights[k]} * decode(chunk, updates[k], block, i);
  }
  return saturate_sum(sum);
}

/// Calls `visit` with any codec but topk as a std::integral_constant.
template <class Visit>
[[gnu::always_inline]] constexpr auto with_codec(Compression codec, Visit visit) {
  using enum Compression;
  if (codec == int8) return visit(std::integral_constant<Compression, int8>{});
  if (codec == int4) return visit(std::integral_constant<Compression, int4>{});
  if (codec == fp16) return visit(std::integral_constant<Compression, fp16>{});
  if (codec == bf16) return visit(std::integral_constant<Compression, bf16>{});
  return visit(std::integral_constant<Compression, none>{});
}

}  // namespace libatoll::kernels
