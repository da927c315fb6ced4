// What the passes do to one block. Highway compiles this file once for each target.

#if defined(ATOLL_KERNELS_CPU_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATOLL_KERNELS_CPU_BLOCKS_INL_H
#undef ATOLL_KERNELS_CPU_BLOCKS_INL_H
#else
#define ATOLL_KERNELS_CPU_BLOCKS_INL_H
#endif

#include <array>

#include "kernels/codec.h"
#include "kernels/cpu/lanes-inl.h"
#include "kernels/fingerprint.h"

HWY_BEFORE_NAMESPACE();
namespace libatoll::kernels::cpu::HWY_NAMESPACE {

// Hardware prefetchers stop at the end of every small page.
constexpr std::size_t kBytesAhead = 2048;

// Takes the address as a number, since it may lie past the end of the array.
template <std::size_t kBlockBytes>
HWY_INLINE void prefetch_after(const void* block) {
  const auto ahead = reinterpret_cast<std::uintptr_t>(block) + kBytesAhead;
#pragma GCC unroll 16
  for (std::size_t i = 0; i < kBlockBytes; i += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + i));  // NOLINT(*-no-int-to-ptr)
  }
}

// The state is in huge pages. Xeons still gain from prefetching it, and Zen 3 loses.
HWY_INLINE void prefetch_state(const float* block) {
  if (HWY_TARGET == HWY_AVX3) prefetch_after<kBlock * sizeof(float)>(block);
}

/// Writes the update of a parameter that has `count` values from here on, and returns its peak.
template <class T>
HWY_INLINE Magnitude subtract(const float* shared, const std::byte* parameter, std::size_t count,
                              float* HWY_RESTRICT update) {
  if (HWY_UNLIKELY(count < kBlock)) {
    Magnitude peak = 0;
    for (std::size_t i = 0; i < kBlock; ++i) {
      update[i] = i < count ? widen(narrow<T>(shared[i])) - widen(read<T>(parameter, i)) : 0;
      peak = larger(peak, magnitude(update[i]));
    }
    return peak;
  }
  Ints peaks = hn::Zero(kInts);
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kBlock; i += kLanes) {
    const Floats start = as_stored<T>(hn::Load(kFloats, shared + i));
    const Floats difference = hn::Sub(start, load_floats<T>(parameter, i));
    hn::Store(difference, kFloats, update + i);
    peaks = raise_peaks(peaks, difference);
  }
  return peak_of(peaks);
}

/// Writes a block of the shared model to a parameter that has `count` values from here on.
template <class T>
HWY_INLINE void write_back(const float* shared, std::byte* parameter, std::size_t count) {
  HWY_ALIGN std::byte cast[kBlock * sizeof(T)];
  const auto* from = reinterpret_cast<const std::byte*>(shared);
  if constexpr (!std::is_same_v<T, float>) {
    for (std::size_t i = 0; i < kBlock; i += kLanes) {
      store_floats<T>(hn::Load(kFloats, shared + i), cast, i);
    }
    from = cast;
  }
  // PyTorch aligns to a whole vector, but malloc and NumPy only to 16 bytes.
  const hn::CappedTag<std::uint32_t, 4> narrow_tag;
  if (count >= kBlock && can_stream(kWords, parameter)) {
    stream(kWords, parameter, from, sizeof cast);
  } else if (count >= kBlock && can_stream(narrow_tag, parameter)) {
    stream(narrow_tag, parameter, from, sizeof cast);
  } else {
    std::memcpy(parameter, from, HWY_MIN(count, kBlock) * sizeof(T));
  }
}

HWY_INLINE void quantize_block(const float* block, Floats inverse, std::byte* to) {
#if HWY_TARGET == HWY_AVX2
  // Highway 1.0 narrows one vector at a time, which takes four times the shuffles.
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kBlock; i += 4 * kLanes) {
    __m256i whole[4];
#pragma GCC unroll 4
    for (std::size_t k = 0; k < 4; ++k) {
      whole[k] =
          _mm256_cvtps_epi32(hn::Mul(hn::Load(kFloats, block + i + k * kLanes), inverse).raw);
    }
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]),
                                             _mm256_packs_epi32(whole[2], whole[3]));
    store(Ints{_mm256_permutevar8x32_epi32(bytes, order)}, kInts, to + i, 0);
  }
#else
  const Tag<std::uint8_t> tag;
#pragma GCC unroll 8
  for (std::size_t i = 0; i < kBlock; i += kLanes) {
    const Floats scaled = hn::Mul(hn::Load(kFloats, block + i), inverse);
    const Floats rounded = hn::Add(scaled, hn::Set(kFloats, kRounder));
    store(hn::TruncateTo(tag, hn::BitCast(kWords, rounded)), tag, to, i);
  }
#endif
}

HWY_INLINE void quantize_nibbles(const float* block, Floats inverse, std::byte* to) {
  const Tag<std::uint8_t> tag;
  const Floats rounder = hn::Set(kFloats, kRounder);
#pragma GCC unroll 8
  for (std::size_t i = 0; i < kHalfBlock; i += kLanes) {
    const Floats low = hn::Add(hn::Mul(hn::Load(kFloats, block + i), inverse), rounder);
    const Floats high =
        hn::Add(hn::Mul(hn::Load(kFloats, block + kHalfBlock + i), inverse), rounder);
    const auto both = hn::OrAnd(hn::ShiftLeft<4>(hn::BitCast(kWords, high)),
                                hn::BitCast(kWords, low), hn::Set(kWords, 15));
    store(hn::TruncateTo(tag, both), tag, to, i);
  }
}

/// Encodes consecutive blocks. It writes each one turn late, since a block's scale takes two
/// divisions, and the next block can be computed while they run.
template <Compression kCodec>
class Packer {
 public:
  HWY_INLINE Packer(const Chunk& chunk, std::byte* wire, std::size_t first)
      : values_(wire + chunk.values_at(first)), scales_(wire + chunk.scale_at(first)) {}

  /// Where to compute the next block.
  HWY_INLINE float* next() { return blocks_[count_ % 2]; }

  /// Takes the block in next(), whose values have this peak.
  HWY_INLINE void add(Magnitude peak) {
    peak_ = larger(peak_, peak);
    float* const block = next();
    if (HWY_UNLIKELY(peak > ceiling_of(kCodec))) {
      const float ceiling = from_bits(ceiling_of(kCodec));
      for (std::size_t i = 0; i < kBlock; ++i) block[i] = clamp_to(block[i], ceiling);
    }
    const Scale scale = scale_for(kCodec, HWY_MIN(peak, ceiling_of(kCodec)));
    if (HWY_UNLIKELY(scale.boost != 1)) {
      for (std::size_t i = 0; i < kBlock; ++i) block[i] *= scale.boost;
    }
    if (count_ > 0) write_last();
    last_is_finite_ = peak < kInfinite;
    last_inverse_ = scale.inverse;
    if (is_scaled(kCodec))
      write(last_is_finite_ ? to_bits(scale.scale) : kQuietNaN, scales_, count_);
    ++count_;
  }

  /// Returns the peak of all blocks, of which there must be at least one.
  HWY_INLINE Magnitude finish() {
    write_last();
    return peak_;
  }

 private:
  HWY_INLINE void write_last() {
    constexpr std::size_t kBytes = values_bytes(kCodec);
    std::byte* const to = values_ + (count_ - 1) * kBytes;
    if (HWY_UNLIKELY(!last_is_finite_)) {
      for (std::size_t i = 0; i < kBytes / sizeof kPoison; ++i) write(kPoison, to, i);
      return;
    }
    const float* const block = blocks_[(count_ - 1) % 2];
    const Floats inverse = hn::Set(kFloats, last_inverse_);
    if constexpr (kCodec == Compression::int8) return quantize_block(block, inverse, to);
    if constexpr (kCodec == Compression::int4) return quantize_nibbles(block, inverse, to);
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kBlock; i += kLanes) {
      const Floats x = hn::Load(kFloats, block + i);
      if constexpr (kCodec == Compression::none) store_floats<float>(x, to, i);
      if constexpr (kCodec == Compression::bf16) store_floats<BFloat>(x, to, i);
      if constexpr (kCodec == Compression::fp16) store_floats<Half>(hn::Mul(x, inverse), to, i);
    }
  }

  HWY_ALIGN float blocks_[2][kBlock];
  std::byte* values_;
  std::byte* scales_;
  std::size_t count_ = 0;
  Magnitude peak_ = 0;
  float last_inverse_ = 1;
  bool last_is_finite_ = true;
};

/// Decodes one block.
template <Compression kCodec>
class Unpacker {
 public:
  HWY_INLINE Unpacker(const Chunk& chunk, const std::byte* wire, std::size_t block)
      : values_(wire + chunk.values_at(block)),
        scale_(
            hn::Set(kFloats, is_scaled(kCodec) ? read<float>(wire + chunk.scale_at(block)) : 1)) {}

  HWY_INLINE Floats at(std::size_t i) const {
    if constexpr (kCodec == Compression::none) {
      return load_floats<float>(values_, i);
    } else if constexpr (kCodec == Compression::bf16) {
      return load_floats<BFloat>(values_, i);
    } else if constexpr (kCodec == Compression::fp16) {
      return hn::Mul(load_floats<Half>(values_, i), scale_);
    } else if constexpr (kCodec == Compression::int4) {
      const Ints both = hn::PromoteTo(kInts, load(Tag<std::int8_t>(), values_, i % kHalfBlock));
      const Ints whole = hn::ShiftRight<28>(hn::ShiftLeftSame(both, i < kHalfBlock ? 28 : 24));
      return hn::Mul(hn::ConvertTo(kFloats, whole), scale_);
    } else {
      const Ints whole = hn::PromoteTo(kInts, load(Tag<std::int8_t>(), values_, i));
      return hn::Mul(hn::ConvertTo(kFloats, whole), scale_);
    }
  }

 private:
  const std::byte* values_;
  Floats scale_;
};

// One more than a block, since a load one key further on puts the odd keys in the even lanes.
alignas(kCacheLine) inline constexpr auto kKeys = [] {
  std::array<std::uint32_t, kBlock + 1> keys{};
  for (std::size_t i = 0; i < kBlock; ++i) keys[i] = key_at(i);
  return keys;
}();

/// Makes the Digest of an array from its values, as they pass through registers.
class Digester {
 public:
  HWY_INLINE explicit Digester(Array array)
      : sums_(hn::Zero(SumTag())), peaks_(hn::Zero(kInts)), array_(array) {}

  /// Takes values `i` and on of the current block.
  HWY_INLINE void add(Floats x, std::size_t i) {
    const auto words = hn::BitCast(kWords, x);
    auto products = hn::MulEven(words, hn::Load(kWords, &kKeys[i]));
#if HWY_TARGET != HWY_SCALAR
    const auto odd = hn::BitCast(kWords, hn::ShiftRight<32>(hn::BitCast(SumTag(), words)));
    products = hn::Add(products, hn::MulEven(odd, hn::LoadU(kWords, &kKeys[i + 1])));
#endif
    sums_ = hn::Add(sums_, products);
    peaks_ = raise_peaks(peaks_, x);
  }

  HWY_INLINE void end_block(std::size_t block) {
    hash_ += block_hash(hn::GetLane(hn::SumOfLanes(SumTag(), sums_)), block, array_);
    sums_ = hn::Zero(SumTag());
  }

  HWY_INLINE Digest digest() const { return {hash_, peak_of(peaks_)}; }

 private:
  using SumTag = hn::ScalableTag<std::uint64_t>;

  hn::Vec<SumTag> sums_;
  Ints peaks_;
  std::uint64_t hash_ = 0;
  Array array_;
};

}  // namespace libatoll::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
