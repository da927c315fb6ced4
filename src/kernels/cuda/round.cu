// The two fused passes of a round, and the weighted sum between them.

#include "kernels/cuda/launches.h"
#include "kernels/cuda/picks.cuh"
#include "kernels/step.h"

namespace libatoll::kernels::cuda {
namespace {

template <class T>
__device__ Floats subtract(const Floats& shared, const Quad<T>& parameter) {
  Floats update = to_floats(from_floats<T>(shared));
  const Floats end = to_floats(parameter);
  for (unsigned i = 0; i < kLaneValues; ++i) update.at[i] -= end.at[i];
  return update;
}

__device__ Floats update_of(const Model& model, const Segment& part, std::size_t block) {
  Floats update = quad_of<float>(model.shared + block * kBlock);
  with_float_type(part.dtype, [&]<class T>(T) {
    update = subtract(update, load_parameter<T>(part, block, {}));
  });
  for (unsigned i = 0; i < kLaneValues; ++i) {
    if (lane() * kLaneValues + i >= part.count_from(block)) update.at[i] = 0;
  }
  return update;
}

// Returns the block's peak.
template <Compression kCodec>
__device__ Magnitude pack(Floats update, const Chunk& chunk, std::byte* wire, std::size_t block) {
  const Magnitude peak = __reduce_max_sync(kEveryLane, peak_of(update));
  std::byte* const values = wire + chunk.values_at(block);
  Scale scale = scale_for(kCodec, min(peak, ceiling_of(kCodec)));
  if (peak > ceiling_of(kCodec)) {
    for (float& x : update.at) x = clamp_to(x, from_bits(ceiling_of(kCodec)));
  }
  if (peak >= kInfinite) {
    scale.scale = from_bits(kQuietNaN);
    for (unsigned i = lane(); i < values_bytes(kCodec) / sizeof kPoison; i += kWarp) {
      reinterpret_cast<std::uint32_t*>(values)[i] = kPoison;
    }
  } else if constexpr (kCodec == Compression::none) {
    quad_of<float>(values) = update;
  } else if constexpr (kCodec == Compression::bf16) {
    quad_of<BFloat>(values) = from_floats<BFloat>(update);
  } else if constexpr (kCodec == Compression::fp16) {
    for (float& x : update.at) x *= scale.inverse;
    quad_of<Half>(values) = from_floats<Half>(update);
  } else if constexpr (kCodec == Compression::int4) {
    std::uint32_t low = 0;
    for (unsigned i = 0; i < kLaneValues; ++i)
      low |= (quantize(update.at[i], scale) & 15U) << 8 * i;
    const std::uint32_t high = __shfl_down_sync(kEveryLane, low, kWarp / 2);
    if (lane() < kWarp / 2) reinterpret_cast<std::uint32_t*>(values)[lane()] = low | high << 4;
  } else {
    Quad<std::int8_t> whole;
    for (unsigned i = 0; i < kLaneValues; ++i) whole.at[i] = quantize(update.at[i], scale);
    quad_of<std::int8_t>(values) = whole;
  }
  if (is_scaled(kCodec) && lane() == 0) {
    *reinterpret_cast<float*>(wire + chunk.scale_at(block)) = scale.scale;
  }
  return peak;
}

template <Compression kCodec>
__device__ Floats unpack(const Chunk& chunk, const std::byte* wire, std::size_t block) {
  const std::byte* const values = wire + chunk.values_at(block);
  if constexpr (kCodec == Compression::none) {
    return quad_of<float>(values);
  } else if constexpr (kCodec == Compression::bf16) {
    return to_floats(quad_of<BFloat>(values));
  } else {
    Floats update;
    if constexpr (kCodec == Compression::fp16) {
      update = to_floats(quad_of<Half>(values));
    } else if constexpr (kCodec == Compression::int4) {
      const auto word = reinterpret_cast<const std::uint32_t*>(values)[lane() % (kWarp / 2)];
      for (unsigned i = 0; i < kLaneValues; ++i)
        update.at[i] = nibble(word, 2 * i + lane() / (kWarp / 2));
    } else {
      const Quad<std::int8_t> whole = quad_of<std::int8_t>(values);
      for (unsigned i = 0; i < kLaneValues; ++i) update.at[i] = whole.at[i];
    }
    const float scale = *reinterpret_cast<const float*>(wire + chunk.scale_at(block));
    for (float& x : update.at) x *= scale;
    return update;
  }
}

template <Compression kCodec>
__global__ __launch_bounds__(kTileThreads) void encode_kernel(Model model, std::size_t first_chunk,
                                                              std::byte* wire, Magnitude* peaks) {
  constexpr unsigned kChunkTiles = blocks_per_chunk(kCodec) / kTile;
  const std::size_t first = first_chunk * blocks_per_chunk(kCodec) + first_block_of_warp();
  if (first >= model.blocks) return;
  const unsigned nth = blockIdx.x / kChunkTiles;
  const Chunk chunk = Chunk::at(first_chunk + nth, kCodec, model.blocks);
  wire += nth * blocks_per_chunk(kCodec) * block_bytes(kCodec);

  // These loads are under way while the warp looks for its parameter.
  Floats updates[kWarpBlocks];
#pragma unroll
  for (unsigned b = 0; b < kWarpBlocks; ++b) {
    updates[b] = quad_of<float>(model.shared + min(first + b, model.blocks - 1) * kBlock);
  }
  Cursor cursor(model, first);
  Magnitude peak = 0;
  if (const Segment& parameter = cursor.seek(first); is_regular(parameter, first, kWarpBlocks)) {
    with_float_type(parameter.dtype, [&]<class T>(T) {
      const std::byte* const values = parameter.data_at(first);
#pragma unroll
      for (unsigned b = 0; b < kWarpBlocks; ++b) {
        updates[b] = subtract(updates[b], Quad<T>(quad_of<T>(values + b * kBlock * sizeof(T))));
      }
    });
#pragma unroll
    for (unsigned b = 0; b < kWarpBlocks; ++b) {
      peak = larger(peak, pack<kCodec>(updates[b], chunk, wire, first + b));
    }
  } else {
#pragma unroll 1
    for (std::size_t block = first; block < min(first + kWarpBlocks, model.blocks); ++block) {
      const Floats update = update_of(model, cursor.seek(block), block);
      peak = larger(peak, pack<kCodec>(update, chunk, wire, block));
    }
  }
  if (lane() == 0) atomicMax(&peaks[nth], peak);
}

__global__ __launch_bounds__(kTileThreads) void sparsify_kernel(Model model,
                                                                std::size_t first_chunk,
                                                                std::byte* wire, Magnitude* peaks) {
  constexpr std::size_t kChunkBlocks = blocks_per_chunk(Compression::topk);
  const std::size_t first = first_chunk * kChunkBlocks + first_block_of_warp();
  const unsigned nth = blockIdx.x / (kChunkBlocks / kTile);
  const unsigned tile = blockIdx.x % (kChunkBlocks / kTile);
  const Chunk chunk = Chunk::at(first_chunk + nth, Compression::topk, model.blocks);
  wire += nth * kMaxChunkBytes;

  // The loads of the feedback are under way while the warp looks for its parameter.
  Share share = {};
#pragma unroll
  for (unsigned b = 0; b < kWarpBlocks; ++b) {
    if (first + b < model.blocks)
      share[b] = quad_of<float>(model.feedback.last + (first + b) * kBlock);
  }
  Cursor cursor(model, first);
#pragma unroll
  for (unsigned b = 0; b < kWarpBlocks; ++b) {
    if (first + b >= model.blocks) break;
    const Floats update = update_of(model, cursor.seek(first + b), first + b);
    for (unsigned i = 0; i < kLaneValues; ++i)
      share[b].at[i] = model.feedback.added_to(update.at[i], share[b].at[i]);
  }

  const Magnitude peak = pick(share, wire + picks_at(chunk, 0, tile));
#pragma unroll
  for (unsigned b = 0; b < kWarpBlocks; ++b) {
    if (first + b < model.blocks)
      quad_of<float>(model.feedback.next + (first + b) * kBlock) = share[b];
  }
  if (threadIdx.x != 0) return;
  if (tile == 0) *reinterpret_cast<Layers*>(wire) = 1;
  atomicMax(&peaks[nth], peak);
}

// As wide_weighted_sum() does, for a sum that was not finite in float32.
template <Compression kCodec>
__device__ __noinline__ float sum_widely(const gpu::Terms& terms, const Chunk& chunk,
                                         std::size_t offset, std::size_t block, unsigned i) {
  double sum = 0;
  for (std::size_t k = 0; k < terms.count; ++k) {
    sum += double{terms.weights[k]} * unpack<kCodec>(chunk, terms.updates[k] + offset, block).at[i];
  }
  return saturate_sum(sum);
}

template <Compression kCodec>
__global__ __launch_bounds__(kTileThreads) void combine_kernel(
    std::size_t blocks, const __grid_constant__ gpu::Terms terms, std::size_t first_chunk,
    std::byte* wire, Magnitude* peaks) {
  constexpr unsigned kChunkTiles = blocks_per_chunk(kCodec) / kTile;
  const std::size_t first = first_chunk * blocks_per_chunk(kCodec) + first_block_of_warp();
  if (first >= blocks) return;
  const unsigned nth = blockIdx.x / kChunkTiles;
  const Chunk chunk = Chunk::at(first_chunk + nth, kCodec, blocks);
  const std::size_t offset = nth * blocks_per_chunk(kCodec) * block_bytes(kCodec);

  // Adding to -0 keeps the sign of a first term that is zero.
  Floats sums[kWarpBlocks];
  for (Floats& sum : sums) sum = {-0.0F, -0.0F, -0.0F, -0.0F};
  for (std::size_t k = 0; k < terms.count; ++k) {
#pragma unroll
    for (unsigned b = 0; b < kWarpBlocks; ++b) {
      const Floats update =
          unpack<kCodec>(chunk, terms.updates[k] + offset, min(first + b, blocks - 1));
      for (unsigned i = 0; i < kLaneValues; ++i) sums[b].at[i] += terms.weights[k] * update.at[i];
    }
  }

  Magnitude peak = 0;
#pragma unroll
  for (unsigned b = 0; b < kWarpBlocks; ++b) {
    if (first + b >= blocks) break;
#pragma unroll
    for (unsigned i = 0; i < kLaneValues; ++i) {
      if (magnitude(sums[b].at[i]) < kInfinite) continue;
      sums[b].at[i] = sum_widely<kCodec>(terms, chunk, offset, first + b, i);
    }
    __syncwarp();  // Every lane has read the block's scale before one overwrites it.
    peak = larger(peak, wire != nullptr ? pack<kCodec>(sums[b], chunk, wire + offset, first + b)
                                        : __reduce_max_sync(kEveryLane, peak_of(sums[b])));
  }
  if (lane() == 0) atomicMax(&peaks[nth], peak);
}

template <Compression kCodec, bool kPlain>
__global__ __launch_bounds__(kTileThreads) void apply_kernel(Model model, OuterStep step,
                                                             const std::byte* wire,
                                                             Digests* digests) {
  constexpr unsigned kChunkTiles = blocks_per_chunk(kCodec) / kTile;
  const std::size_t first = first_block_of_warp();
  const unsigned index = blockIdx.x / kChunkTiles;
  const Chunk chunk = Chunk::at(index, kCodec, model.blocks);
  step.plain = kPlain;
  wire += chunk.offset();

  Floats updates[kWarpBlocks];
  const bool layered =
      kCodec == Compression::topk && *reinterpret_cast<const Layers*>(wire) != kDense;
  if (layered) add_layers(chunk, wire, blockIdx.x % kChunkTiles, updates);
  if (first >= model.blocks) return;
  Floats shared[kWarpBlocks];
  Floats momentum[kWarpBlocks] = {};
#pragma unroll
  for (unsigned b = 0; b < kWarpBlocks; ++b) {
    const std::size_t block = min(first + b, model.blocks - 1);
    shared[b] = quad_of<float>(model.shared + block * kBlock);
    if (!kPlain) momentum[b] = quad_of<float>(model.momentum + block * kBlock);
    if constexpr (kCodec != Compression::topk) {
      updates[b] = unpack<kCodec>(chunk, wire, block);
    } else if (!layered) {
      updates[b] = unpack<Compression::int8>(dense_part(chunk), wire + kHeadBytes, block);
    }
  }

  Cursor cursor(model, first);
  const Segment& parameter = cursor.seek(first);
  Digester of_shared(Array::shared);
  Digester of_momentum(Array::momentum);
#pragma unroll
  for (unsigned b = 0; b < kWarpBlocks; ++b) {
    const std::size_t block = first + b;
    if (block >= model.blocks) break;
    for (unsigned i = 0; i < kLaneValues; ++i) {
      take_step(step, updates[b].at[i], shared[b].at[i], momentum[b].at[i]);
    }
    quad_of<float>(model.shared + block * kBlock) = shared[b];
    if (!kPlain) quad_of<float>(model.momentum + block * kBlock) = momentum[b];
    of_shared.add(shared[b], model.origin + block);
    if (!kPlain) of_momentum.add(momentum[b], model.origin + block);
  }
  if (is_regular(parameter, first, kWarpBlocks)) {
    with_float_type(parameter.dtype, [&]<class T>(T) {
      std::byte* const values = parameter.data_at(first);
#pragma unroll
      for (unsigned b = 0; b < kWarpBlocks; ++b) {
        quad_of<T>(values + b * kBlock * sizeof(T)) = from_floats<T>(shared[b]);
      }
    });
  } else {
#pragma unroll 1
    for (std::size_t block = first; block < min(first + kWarpBlocks, model.blocks); ++block) {
      store_parameter(cursor.seek(block), block, quad_of<float>(model.shared + block * kBlock));
    }
  }
  of_shared.add_to(digests[index].shared);
  if (!kPlain) of_momentum.add_to(digests[index].momentum);
}

unsigned tiles_of_chunks(const Model& model, std::size_t first, std::size_t end) {
  return tiles_in(Chunk::at(end - 1, model.codec, model.blocks).end -
                  first * blocks_per_chunk(model.codec));
}

}  // namespace

void encode(cudaStream_t stream, const Model& model, std::size_t first, std::size_t end,
            std::byte* wire, Magnitude* peaks) {
  auto kernel =
      with_codec(model.codec, []<class Codec>(Codec) { return &encode_kernel<Codec::value>; });
  if (model.codec == Compression::topk) kernel = sparsify_kernel;
  kernel<<<tiles_of_chunks(model, first, end), kTileThreads, 0, stream>>>(model, first, wire,
                                                                          peaks);
}

void combine(cudaStream_t stream, const Model& model, const gpu::Terms& terms, std::size_t first,
             std::size_t end, std::byte* wire, Magnitude* peaks) {
  with_codec(model.codec, [&]<class Codec>(Codec) {
    const auto kernel = combine_kernel<Codec::value>;
    kernel<<<tiles_of_chunks(model, first, end), kTileThreads, 0, stream>>>(model.blocks, terms,
                                                                            first, wire, peaks);
  });
}

void apply(cudaStream_t stream, const Model& model, const OuterStep& step, const std::byte* wire,
           Digests* digests) {
  auto kernel = with_codec(model.codec, [&]<class Codec>(Codec) {
    return step.plain ? &apply_kernel<Codec::value, true> : &apply_kernel<Codec::value, false>;
  });
  if (model.codec == Compression::topk) kernel = apply_kernel<Compression::topk, true>;
  kernel<<<tiles_in(model.blocks), kTileThreads, 0, stream>>>(model, step, wire, digests);
}

}  // namespace libatoll::kernels::cuda
