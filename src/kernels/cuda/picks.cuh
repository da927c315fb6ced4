#pragma once

// Between a tile's values and its Picks. All threads of the tile make each call together.

#include "kernels/cuda/warp.cuh"

namespace libatoll::kernels::cuda {

inline constexpr unsigned kTileWarps = kTileThreads / kWarp;

/// A thread's values of a tile, and a flag for each: bit 4b + i is for value i of its block b.
using Share = Floats[kWarpBlocks];
using Flags = unsigned;

template <class Visit>
__device__ void for_each_value(Share& share, Visit visit) {
#pragma unroll
  for (unsigned k = 0; k < kWarpBlocks * kLaneValues; ++k)
    visit(share[k / kLaneValues].at[k % kLaneValues], k);
}

template <class Test>
__device__ Flags flag_each(Share& share, Test test) {
  Flags flags = 0;
  for_each_value(share, [&](float x, unsigned k) { flags |= test(x) ? 1U << k : 0; });
  return flags;
}

/// Folds a number from each of the first `warps` warps.
template <class Fold>
__device__ unsigned fold_warps(unsigned own, Fold fold, unsigned warps = kTileWarps) {
  __shared__ unsigned of_warp[kTileWarps];
  __syncthreads();  // The last call's are read.
  if (lane() == 0) of_warp[threadIdx.x / kWarp] = own;
  __syncthreads();
  return fold(lane() < warps ? of_warp[lane()] : 0);
}

__device__ inline unsigned sum_of_tile(unsigned own, unsigned warps = kTileWarps) {
  const auto sum = [](unsigned x) { return __reduce_add_sync(kEveryLane, x); };
  return fold_warps(sum(own), sum, warps);
}

/// Calls visit(value, k, rank) for each flagged value, with its rank among those of the tile.
template <class Visit>
__device__ void for_each_flagged(Share& share, Flags flags, Visit visit) {
  unsigned own = 0;  // A byte for each block.
  for (unsigned b = 0; b < kWarpBlocks; ++b) own |= __popc(flags >> kLaneValues * b & 15) << 8 * b;
  unsigned so_far = own;
  for (unsigned step = 1; step < kWarp; step *= 2) {
    const unsigned lower = __shfl_up_sync(kEveryLane, so_far, step);
    if (lane() >= step) so_far += lower;
  }
  const unsigned of_blocks = __shfl_sync(kEveryLane, so_far, kWarp - 1);
  unsigned start = sum_of_tile(__popc(flags), threadIdx.x / kWarp);
#pragma unroll
  for (unsigned b = 0; b < kWarpBlocks; ++b) {
    unsigned rank = start + ((so_far - own) >> 8 * b & 255);
#pragma unroll
    for (unsigned i = 0; i < kLaneValues; ++i) {
      if (const unsigned k = b * kLaneValues + i; flags >> k & 1) visit(share[b].at[i], k, rank++);
    }
    start += of_blocks >> 8 * b & 255;
  }
}

/// The largest values. Zeros are never picked, and of equal sizes the first are.
__device__ inline Flags choose(Share& share, Magnitude peak) {
  const auto over = [&](Magnitude bar) {
    return flag_each(share, [bar](float x) { return magnitude(x) > bar; });
  };
  Magnitude low = 0;
  Magnitude high = peak;
  unsigned count = sum_of_tile(__popc(over(low)));
  while (count > kPicks && high - low > 1) {
    const Magnitude middle = low + (high - low) / 2;
    if (const unsigned fewer = sum_of_tile(__popc(over(middle))); fewer >= kPicks) {
      low = middle;
      count = fewer;
    } else {
      high = middle;
    }
  }
  if (count <= kPicks) return over(low);
  Flags chosen = over(high);
  const unsigned room = kPicks - sum_of_tile(__popc(chosen));
  for_each_flagged(share, over(low) & ~chosen,
                   [&](float, unsigned k, unsigned rank) { chosen |= rank < room ? 1U << k : 0; });
  return chosen;
}

/// Writes the Picks, and leaves in the share what they do not send. Returns the tile's peak; unless
/// that is finite, it writes nothing.
__device__ inline Magnitude pick(Share& share, std::byte* wire) {
  __shared__ Picks picks;
  constexpr unsigned kWords = sizeof(Picks) / sizeof(std::uint32_t);
  auto* const words = reinterpret_cast<std::uint32_t*>(&picks);
  if (threadIdx.x < kWords) words[threadIdx.x] = 0;

  Magnitude peak = 0;
  for (const Floats& block : share) peak = larger(peak, peak_of(block));
  const auto largest = [](unsigned x) { return __reduce_max_sync(kEveryLane, x); };
  peak = fold_warps(largest(peak), largest);
  if (peak >= kInfinite) return peak;

  const Ruler ruler(peak);
  const auto measure = [&](Flags flags) {
    unsigned sum = 0;
    for_each_value(share,
                   [&](float x, unsigned k) { sum += flags >> k & 1 ? ruler.measure(x) : 0; });
    return static_cast<std::int32_t>(sum_of_tile(sum));
  };
  const Flags chosen = choose(share, peak);
  const std::int32_t count = sum_of_tile(__popc(chosen));
  const std::int32_t sum = measure(chosen);
  const std::int32_t mean = count > 0 ? sum / count : 0;
  const Flags large = chosen & flag_each(share, [&](float x) { return ruler.measure(x) > mean; });
  const std::int32_t large_count = sum_of_tile(__popc(large));
  const std::int32_t large_sum = measure(large);
  const float low = ruler.level(sum - large_sum, count - large_count);
  const float high = ruler.level(large_sum, large_count);

  for_each_flagged(share, chosen, [&](float& x, unsigned k, unsigned j) {
    const unsigned mark = j + threadIdx.x / kWarp * kWarpBlocks + k / kLaneValues;
    const std::uint32_t sign = to_bits(x) & 0x80000000;
    atomicOr(&picks.marks[mark / 32], 1U << mark % 32);
    atomicOr(&picks.large[j / 32], (large >> k & 1) << j % 32);
    picks.places[j] = sign >> 24 | (lane() * kLaneValues + k % kLaneValues);
    x -= from_bits(sign | to_bits(large >> k & 1 ? high : low));
  });
  if (threadIdx.x < 2) picks.levels[threadIdx.x] = threadIdx.x == 0 ? low : high;
  __syncthreads();
  if (threadIdx.x < kWords)
    reinterpret_cast<std::uint32_t*>(wire)[threadIdx.x] = words[threadIdx.x];
  return peak;
}

/// Adds up a tile of the layers of a chunk, with a thread for each mark.
__device__ inline void add_layers(const Chunk& chunk, const std::byte* wire, unsigned tile,
                                  Share& share) {
  __shared__ Floats sums[kTile][kWarp];
  const unsigned warp = threadIdx.x / kWarp;
  for (unsigned b = 0; b < kWarpBlocks; ++b) sums[warp * kWarpBlocks + b][lane()] = {};
  __syncthreads();
  for (Layers layer = 0; layer < *reinterpret_cast<const Layers*>(wire); ++layer) {
    const auto& picks = *reinterpret_cast<const Picks*>(wire + picks_at(chunk, layer, tile));
    if (threadIdx.x < kPicks + kTile && picks.marks[warp] >> lane() & 1) {
      unsigned j = __popc(picks.marks[warp] & ((1U << lane()) - 1));
      for (unsigned word = 0; word < warp; ++word) j += __popc(picks.marks[word]);
      j %= kPicks;
      reinterpret_cast<float*>(sums)[picks.place(j, threadIdx.x)] += picks.value(j);
    }
    __syncthreads();
  }
  for (unsigned b = 0; b < kWarpBlocks; ++b) share[b] = sums[warp * kWarpBlocks + b][lane()];
}

}  // namespace libatoll::kernels::cuda
