#include "kernels/cpu/passes.h"

#include "kernels/cpu/targets.h"
#include "kernels/sparse.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/passes.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace libatoll::kernels::cpu::HWY_NAMESPACE {
namespace {

// A copy whose codec the compiler knows, and which no store through a byte pointer can change.
template <Compression kCodec>
HWY_INLINE Chunk pinned(const Chunk& chunk) {
  return {kCodec, chunk.first, chunk.end};
}

template <Compression kCodec, class T>
HWY_NOINLINE Magnitude encode_as(const Segment parameter, const float* shared, const Chunk& where,
                                 std::byte* wire) {
  const Chunk chunk = pinned<kCodec>(where);
  const std::byte* values = parameter.data;
  Packer<kCodec> packer(chunk, wire, parameter.first);
  for (std::size_t block = parameter.first; block < parameter.end(); ++block) {
    const float* const start = shared + block * kBlock;
    prefetch_state(start);
    prefetch_after<kBlock * sizeof(T)>(values);
    prefetch_after<values_bytes(kCodec)>(wire + chunk.values_at(block));
    packer.add(subtract<T>(start, values, parameter.count_from(block), packer.next()));
    values += kBlock * sizeof(T);
  }
  return packer.finish();
}

// Replaces the sums of a block that are not finite, and returns the new peak.
HWY_NOINLINE Magnitude redo_wide(std::span<const std::byte* const> updates, const float* weights,
                                 const Chunk& chunk, std::size_t block, float* sums) {
  Magnitude peak = 0;
  for (std::size_t i = 0; i < kBlock; ++i) {
    if (magnitude(sums[i]) >= kInfinite) {
      sums[i] = wide_weighted_sum(chunk, updates, weights, block, i);
    }
    peak = larger(peak, magnitude(sums[i]));
  }
  return peak;
}

template <Compression kCodec>
HWY_NOINLINE Magnitude combine_as(std::span<const std::byte* const> updates,
                                  std::span<const float> weights, const Chunk& where,
                                  std::size_t first, std::size_t end, std::byte* wire) {
  constexpr std::size_t kBytes = values_bytes(kCodec);
  constexpr std::size_t kRegisters = 8;
  const Chunk chunk = pinned<kCodec>(where);
  Packer<kCodec> packer(chunk, wire, first);
  for (std::size_t block = first; block < end; ++block) {
    prefetch_after<kBytes>(wire + chunk.values_at(block));
    for (const std::byte* update : updates) prefetch_after<kBytes>(update + chunk.values_at(block));
    float* const out = packer.next();
    Ints peaks = hn::Zero(kInts);
    for (std::size_t i = 0; i < kBlock; i += kRegisters * kLanes) {
      Floats sums[kRegisters];
      const Unpacker<kCodec> leader(chunk, updates[0], block);
#pragma GCC unroll 8
      for (std::size_t r = 0; r < kRegisters; ++r) {
        sums[r] = hn::Mul(hn::Set(kFloats, weights[0]), leader.at(i + r * kLanes));
      }
      for (std::size_t k = 1; k < updates.size(); ++k) {
        const Unpacker<kCodec> update(chunk, updates[k], block);
        const Floats weight = hn::Set(kFloats, weights[k]);
#pragma GCC unroll 8
        for (std::size_t r = 0; r < kRegisters; ++r) {
          sums[r] = hn::Add(sums[r], hn::Mul(weight, update.at(i + r * kLanes)));
        }
      }
#pragma GCC unroll 8
      for (std::size_t r = 0; r < kRegisters; ++r) {
        hn::Store(sums[r], kFloats, out + i + r * kLanes);
        peaks = raise_peaks(peaks, sums[r]);
      }
    }
    const Magnitude peak = peak_of(peaks);
    packer.add(peak < kInfinite ? peak : redo_wide(updates, weights.data(), where, block, out));
  }
  return packer.finish();
}

// The bound comes from the very bytes that are kept, whatever happens to the source meanwhile.
template <Compression kCodec>
HWY_NOINLINE Magnitude receive_as(const Chunk& chunk, const std::byte* from, std::byte* to) {
  const std::size_t bytes = chunk.values_at(chunk.end);
  Ints peaks = hn::Zero(kInts);
  for (std::size_t i = 0; i < bytes / sizeof(float); i += kLanes) {
    const auto words = load(kWords, from, i);
    hn::Stream(words, kWords, reinterpret_cast<std::uint32_t*>(to) + i);
    if (top_level(kCodec) == 0) peaks = raise_peaks(peaks, hn::BitCast(kFloats, words));
    if (values_bytes(kCodec) == 2 * kBlock) {
      peaks = raise_peaks(peaks, hn::BitCast(kFloats, hn::ShiftLeft<16>(words)));
    }
  }
  hwy::FlushStream();
  if (!is_scaled(kCodec)) return peak_of(peaks);

  Magnitude scale = 0;
  for (std::size_t i = 0; i < chunk.end - chunk.first; ++i) {
    const auto bits = read<std::uint32_t>(from + bytes, i);
    write(bits, to + bytes, i);
    scale = larger(scale, magnitude(from_bits(bits)));
  }
  const Half half{static_cast<std::uint16_t>(peak_of(peaks) >> 16)};
  return magnitude((top_level(kCodec) > 0 ? top_level(kCodec) + 1 : widen(half)) *
                   from_bits(scale));
}

HWY_INLINE void write_block(const float* shared, const Segment& parameter, std::size_t block) {
  const float* from = shared + block * kBlock;
  std::byte* to = parameter.data_at(block);
  const std::size_t count = parameter.count_from(block);
  if (parameter.dtype == DType::float32) return write_back<float>(from, to, count);
  if (parameter.dtype == DType::bfloat16) return write_back<BFloat>(from, to, count);
  if (parameter.dtype == DType::float16) return write_back<Half>(from, to, count);
  write_back<double>(from, to, count);
}

template <Compression kCodec, bool kPlain>
HWY_NOINLINE Digests apply_as(const OuterStep& step, const Chunk& where, const std::byte* wire,
                              float* shared, float* momentum, const Segment parameter,
                              std::size_t origin) {
  const Chunk chunk = pinned<kCodec>(where);
  const Floats lr = hn::Set(kFloats, kPlain ? step.gain : step.lr);
  const Floats decay = hn::Set(kFloats, step.momentum);
  Digester of_shared(Array::shared);
  Digester of_momentum(Array::momentum);
  for (std::size_t block = parameter.first; block < parameter.end(); ++block) {
    float* const s = shared + block * kBlock;
    float* const m = momentum + block * kBlock;
    prefetch_after<values_bytes(kCodec)>(wire + chunk.values_at(block));
    prefetch_state(s);
    if (!kPlain) prefetch_state(m);
    const Unpacker<kCodec> update(chunk, wire, block);
#pragma GCC unroll 2
    for (std::size_t i = 0; i < kBlock; i += kLanes) {
      Floats change = update.at(i);
      if constexpr (!kPlain) {
        const Floats velocity = hn::Add(hn::Mul(decay, hn::Load(kFloats, m + i)), change);
        hn::Store(velocity, kFloats, m + i);
        of_momentum.add(velocity, i);
        change = hn::Add(change, hn::Mul(decay, velocity));
      }
      const Floats next = hn::Sub(hn::Load(kFloats, s + i), hn::Mul(lr, change));
      hn::Store(next, kFloats, s + i);
      of_shared.add(next, i);
    }
    of_shared.end_block(origin + block);
    if (!kPlain) of_momentum.end_block(origin + block);
    write_block(shared, parameter, block);
  }
  return {of_shared.digest(), of_momentum.digest()};
}

template <class T>
HWY_NOINLINE void capture_as(const Segment parameter, float* shared) {
  float* const to = shared + parameter.first * kBlock;
  std::size_t i = 0;
  for (; i + kLanes <= parameter.count; i += kLanes) {
    hn::Store(load_floats<T>(parameter.data, i), kFloats, to + i);
  }
  for (; i < parameter.count; ++i) to[i] = widen(read<T>(parameter.data, i));
  for (; i % kBlock != 0; ++i) to[i] = 0;
}

template <class T>
HWY_NOINLINE bool differs_as(const float* shared, const Segment parameter) {
  for (std::size_t block = parameter.first; block < parameter.end(); ++block) {
    HWY_ALIGN std::byte cast[kBlock * sizeof(T)];
    for (std::size_t i = 0; i < kBlock; i += kLanes) {
      store_floats<T>(hn::Load(kFloats, shared + block * kBlock + i), cast, i);
    }
    const std::size_t bytes = std::min(kBlock, parameter.count_from(block)) * sizeof(T);
    if (std::memcmp(cast, parameter.data_at(block), bytes) != 0) return true;
  }
  return false;
}

void restore(const float* shared, const Segment& parameter) {
  for (std::size_t block = parameter.first; block < parameter.end(); ++block) {
    write_block(shared, parameter, block);
  }
  hwy::FlushStream();
}

Digest digest(const float* array, Array which, const Chunk& chunk, std::size_t origin) {
  Digester digester(which);
  for (std::size_t block = chunk.first; block < chunk.end; ++block) {
    for (std::size_t i = 0; i < kBlock; i += kLanes) {
      digester.add(hn::Load(kFloats, array + block * kBlock + i), i);
    }
    digester.end_block(origin + block);
  }
  return digester.digest();
}

}  // namespace
}  // namespace libatoll::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

// This part only picks among the loops above, so it needs no instruction set of its own.
namespace libatoll::kernels::cpu::HWY_NAMESPACE {
namespace {

Magnitude encode(const Segment& parameter, const float* shared, const Chunk& chunk,
                 std::byte* wire) {
  return with_codec(chunk.codec, [&]<class Codec>(Codec) {
    return with_float_type(parameter.dtype, [&]<class T>(T) {
      return encode_as<Codec::value, T>(parameter, shared, chunk, wire);
    });
  });
}

Magnitude combine(std::span<const std::byte* const> updates, std::span<const float> weights,
                  const Chunk& chunk, std::size_t first, std::size_t end, std::byte* wire) {
  return with_codec(chunk.codec, [&]<class Codec>(Codec) {
    return combine_as<Codec::value>(updates, weights, chunk, first, end, wire);
  });
}

Magnitude receive(const Chunk& chunk, const std::byte* from, std::byte* to) {
  return with_codec(chunk.codec,
                    [&]<class Codec>(Codec) { return receive_as<Codec::value>(chunk, from, to); });
}

Digests apply(const OuterStep& step, const Chunk& chunk, const std::byte* wire, float* shared,
              float* momentum, const Segment& parameter, std::size_t origin) {
  Digests made;
  for_each_dense(chunk, wire, parameter, [&](const Chunk& dense, auto* bytes, const Segment& part) {
    const auto loop = with_codec(dense.codec, [&]<class Codec>(Codec) {
      return step.plain ? apply_as<Codec::value, true> : apply_as<Codec::value, false>;
    });
    const Digests some = loop(step, dense, bytes, shared, momentum, part, origin);
    made.shared.add(some.shared);
    made.momentum.add(some.momentum);
  });
  hwy::FlushStream();
  return made;
}

void capture(const Segment& parameter, float* shared) {
  with_float_type(parameter.dtype, [&]<class T>(T) { capture_as<T>(parameter, shared); });
}

bool differs(const float* shared, const Segment& parameter) {
  return with_float_type(parameter.dtype,
                         [&]<class T>(T) { return differs_as<T>(shared, parameter); });
}

const Passes* table() {
  static constexpr Passes kTable{encode,  combine, receive, apply,
                                 capture, restore, differs, digest};
  return &kTable;
}

}  // namespace
}  // namespace libatoll::kernels::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace libatoll::kernels::cpu {

HWY_EXPORT(table);

const Passes& passes() { return *HWY_DYNAMIC_DISPATCH(table)(); }

}  // namespace libatoll::kernels::cpu
#endif
