// The passes outside a round.

#include "kernels/cuda/launches.h"
#include "kernels/cuda/warp.cuh"

namespace libatoll::kernels::cuda {
namespace {

template <class Visit>
__device__ void for_each_block(const Model& model, Visit visit) {
  const std::size_t first = first_block_of_warp();
  if (first >= model.blocks) return;
  Cursor cursor(model, first);
#pragma unroll 1
  for (std::size_t block = first; block < min(first + kWarpBlocks, model.blocks); ++block) {
    visit(cursor.seek(block), block, quad_of<float>(model.shared + block * kBlock));
  }
}

__global__ void capture_kernel(Model model) {
  for_each_block(model, [&](const Segment& parameter, std::size_t block, Floats& shared) {
    with_float_type(parameter.dtype, [&]<class T>(T) {
      shared = to_floats(load_parameter<T>(parameter, block, {}));
    });
    quad_of<float>(model.momentum + block * kBlock) = {};
  });
}

__global__ void restore_kernel(Model model) {
  for_each_block(model, [](const Segment& parameter, std::size_t block, const Floats& shared) {
    store_parameter(parameter, block, shared);
  });
}

__global__ void compare_kernel(Model model, std::uint32_t* differs) {
  bool same = true;
  for_each_block(model, [&](const Segment& parameter, std::size_t block, const Floats& shared) {
    with_float_type(parameter.dtype, [&]<class T>(T) {
      using Words = Quad<
          std::conditional_t<sizeof(T) == 2, std::uint16_t,
                             std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>>;
      const Quad<T> restored = from_floats<T>(shared);
      const auto expected = std::bit_cast<Words>(restored);
      const auto actual = std::bit_cast<Words>(load_parameter(parameter, block, restored));
      for (unsigned i = 0; i < kLaneValues; ++i) same &= actual.at[i] == expected.at[i];
    });
  });
  if (!__all_sync(kEveryLane, same) && lane() == 0) atomicMax(differs, 1);
}

__global__ void digest_kernel(Model model, Digests* digests) {
  const std::size_t first = first_block_of_warp();
  if (first >= model.blocks) return;
  Digester of_shared(Array::shared);
  Digester of_momentum(Array::momentum);
  for (std::size_t block = first; block < min(first + kWarpBlocks, model.blocks); ++block) {
    const Floats shared = quad_of<float>(model.shared + block * kBlock);
    const Floats momentum = quad_of<float>(model.momentum + block * kBlock);
    of_shared.add(shared, model.origin + block);
    of_momentum.add(momentum, model.origin + block);
  }
  Digests& total = digests[first / blocks_per_chunk(model.codec)];
  of_shared.add_to(total.shared);
  of_momentum.add_to(total.momentum);
}

}  // namespace

void capture(cudaStream_t stream, const Model& model) {
  capture_kernel<<<tiles_in(model.blocks), kTileThreads, 0, stream>>>(model);
}

void restore(cudaStream_t stream, const Model& model) {
  restore_kernel<<<tiles_in(model.blocks), kTileThreads, 0, stream>>>(model);
}

void compare(cudaStream_t stream, const Model& model, std::uint32_t* differs) {
  compare_kernel<<<tiles_in(model.blocks), kTileThreads, 0, stream>>>(model, differs);
}

void digest(cudaStream_t stream, const Model& model, Digests* digests) {
  digest_kernel<<<tiles_in(model.blocks), kTileThreads, 0, stream>>>(model, digests);
}

}  // namespace libatoll::kernels::cuda
