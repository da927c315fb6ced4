#pragma once

// A warp takes a few consecutive blocks of the model, and each of its lanes four values of each.

#include <cuda_fp16.h>

#include "kernels/gpu/module.h"

namespace libatoll::kernels::cuda {

using gpu::Model;

inline constexpr unsigned kWarp = 32;
inline constexpr unsigned kEveryLane = 0xffffffff;
inline constexpr unsigned kLaneValues = kBlock / kWarp;
/// The loads of this many blocks are in flight together.
inline constexpr unsigned kWarpBlocks = 4;
inline constexpr unsigned kTileThreads = kTile / kWarpBlocks * kWarp;

inline unsigned tiles_in(std::size_t blocks) { return (blocks + kTile - 1) / kTile; }

__device__ inline unsigned lane() { return threadIdx.x % kWarp; }
__device__ inline std::size_t first_block_of_warp() {
  return std::size_t{blockIdx.x} * kTile + threadIdx.x / kWarp * kWarpBlocks;
}

/// A lane's part of a block, which one instruction loads or stores.
template <class T>
struct alignas(kLaneValues * sizeof(T)) Quad {
  T at[kLaneValues];
};
using Floats = Quad<float>;

template <class T>
__device__ Quad<T>& quad_of(void* block) {
  return static_cast<Quad<T>*>(block)[lane()];
}
template <class T>
__device__ const Quad<T>& quad_of(const void* block) {
  return static_cast<const Quad<T>*>(block)[lane()];
}

// The hardware's float16 conversions agree with those of numbers.h on all but NaN payloads.
template <class T>
__device__ Floats to_floats(const Quad<T> quad) {
  Floats floats;
  for (unsigned i = 0; i < kLaneValues; ++i) {
    if constexpr (std::is_same_v<T, Half>) {
      floats.at[i] = __half2float(__ushort_as_half(quad.at[i].bits));
    } else {
      floats.at[i] = widen(quad.at[i]);
    }
  }
  return floats;
}

template <class T>
__device__ Quad<T> from_floats(const Floats floats) {
  Quad<T> quad;
  for (unsigned i = 0; i < kLaneValues; ++i) {
    if constexpr (std::is_same_v<T, Half>) {
      quad.at[i] = {__half_as_ushort(__float2half_rn(floats.at[i]))};
    } else {
      quad.at[i] = narrow<T>(floats.at[i]);
    }
  }
  return quad;
}

__device__ inline Magnitude peak_of(const Floats& floats) {
  Magnitude peak = 0;
  for (const float x : floats.at) peak = larger(peak, magnitude(x));
  return peak;
}

/// Finds the parameters of blocks that are asked for in rising order.
class Cursor {
 public:
  __device__ Cursor(const Model& model, std::size_t block)
      : next_(model.segments + model.tiles[block / kTile]), segment_(*next_++) {}

  __device__ const Segment& seek(std::size_t block) {
    while (segment_.end() <= block) segment_ = *next_++;
    return segment_;
  }

 private:
  const Segment* next_;
  Segment segment_;
};

/// Whether the parameter fills `blocks` blocks from this one on, and its quads are aligned.
__device__ inline bool is_regular(const Segment& parameter, std::size_t block,
                                  unsigned blocks = 1) {
  const std::size_t quad = kLaneValues * float_size(parameter.dtype);
  return parameter.count_from(block) >= blocks * kBlock &&
         (reinterpret_cast<std::uintptr_t>(parameter.data) & (quad - 1)) == 0;
}

// A tail or a sliced tensor goes value by value, and a misaligned value byte by byte.
template <class T>
__device__ T read_any(const std::byte* array, std::size_t i) {
  if (reinterpret_cast<std::uintptr_t>(array) % sizeof(T) != 0) return read<T>(array, i);
  return reinterpret_cast<const T*>(array)[i];
}

template <class T>
__device__ void write_any(T value, std::byte* array, std::size_t i) {
  if (reinterpret_cast<std::uintptr_t>(array) % sizeof(T) != 0) return write(value, array, i);
  reinterpret_cast<T*>(array)[i] = value;
}

/// Values past the parameter's end stay as they are in `quad`.
template <class T>
__device__ Quad<T> load_parameter(const Segment& parameter, std::size_t block, Quad<T> quad) {
  const std::byte* const values = parameter.data_at(block);
  if (is_regular(parameter, block)) return quad_of<T>(values);
#pragma unroll
  for (unsigned i = 0; i < kLaneValues; ++i) {
    const unsigned index = lane() * kLaneValues + i;
    if (index < parameter.count_from(block)) quad.at[i] = read_any<T>(values, index);
  }
  return quad;
}

__device__ inline void store_parameter(const Segment& parameter, std::size_t block, Floats floats) {
  with_float_type(parameter.dtype, [&]<class T>(T) {
    std::byte* const values = parameter.data_at(block);
    const Quad<T> quad = from_floats<T>(floats);
    if (is_regular(parameter, block)) {
      quad_of<T>(values) = quad;
      return;
    }
#pragma unroll
    for (unsigned i = 0; i < kLaneValues; ++i) {
      const unsigned index = lane() * kLaneValues + i;
      if (index < parameter.count_from(block)) write_any(quad.at[i], values, index);
    }
  });
}

/// Makes the Digest of an array from a warp's blocks, which lie in one chunk.
class Digester {
 public:
  __device__ explicit Digester(Array array) : array_(array) {}

  __device__ void add(const Floats& floats, std::size_t block) {
    std::uint64_t sum = 0;
    for (unsigned i = 0; i < kLaneValues; ++i) {
      sum += std::uint64_t{to_bits(floats.at[i])} * key_at(lane() * kLaneValues + i);
    }
    for (unsigned other = kWarp / 2; other > 0; other /= 2) {
      sum += __shfl_xor_sync(kEveryLane, sum, other);
    }
    digest_.add({block_hash(sum, block, array_), peak_of(floats)});
  }

  __device__ void add_to(Digest& total) const {
    const Magnitude peak = __reduce_max_sync(kEveryLane, digest_.peak);
    if (lane() != 0) return;
    atomicAdd(reinterpret_cast<unsigned long long*>(&total.hash), digest_.hash);
    atomicMax(&total.peak, peak);
  }

 private:
  Array array_;
  Digest digest_;
};

}  // namespace libatoll::kernels::cuda
