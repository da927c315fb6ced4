#include <algorithm>

#include "kernels/cuda/launches.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/warp.cuh"

namespace libatoll::kernels::cuda {
namespace {

constexpr unsigned kBlendThreads = 64;
constexpr std::size_t kSharedBytes = 48 << 10;
constexpr std::size_t kMostBlocks = 1 << 16;
constexpr std::size_t kMostSpillingBlocks = 512;

constexpr unsigned kProductThreads = 256;
constexpr unsigned kSide = 4;

// A thread takes a column at a time. Its values are in shared memory, unless there is a `spill`.
template <class T>
__global__ void blend_kernel(const __grid_constant__ Recipe recipe, std::byte* out, void* spill,
                             std::uint32_t* flawed) {
  using A = Accumulator<T>;
  extern __shared__ double on_chip[];
  A* const block = spill == nullptr
                       ? reinterpret_cast<A*>(on_chip)
                       : static_cast<A*>(spill) + blockIdx.x * recipe.values * kBlendThreads;
  const auto work = [&](std::size_t k) -> A& { return block[k * kBlendThreads + threadIdx.x]; };
  bool finite = true;
  for (std::size_t i = std::size_t{blockIdx.x} * kBlendThreads + threadIdx.x; i < recipe.count;
       i += std::size_t{gridDim.x} * kBlendThreads) {
    const auto input = [&](std::size_t row) { return read_any<T>(recipe.rows[row], i); };
    write_any(blend_column<T>(recipe, input, work, finite), out, i);
  }
  if (!finite) atomicOr(flawed, 1U);
}

// A block takes one square of the matrix in one slice, and adds its threads up in a fixed order.
template <class T>
__global__ void multiply_kernel(const __grid_constant__ gpu::Products job) {
  const std::size_t squares = (job.side + kSide - 1) / kSide;
  const std::size_t top = (job.diagonal ? blockIdx.x : blockIdx.x / squares) * kSide;
  const std::size_t left = job.diagonal ? top : blockIdx.x % squares * kSide;
  if (left > top) return;

  const std::byte* rows[2 * kSide];
#pragma unroll
  for (unsigned k = 0; k < 2 * kSide; ++k) {
    const std::size_t row = k < kSide ? top + k : left + k - kSide;
    rows[k] = row < job.side ? job.rows[row] : nullptr;
  }
  double sums[kSide * kSide] = {};
  for (std::size_t i = std::size_t{blockIdx.y} * kProductThreads + threadIdx.x; i < job.count;
       i += job.slices * kProductThreads) {
    const auto value = [&](const std::byte* row) -> double {
      return row == nullptr ? 0 : to_accumulator(read_any<T>(row, i));
    };
    const double center = value(job.center);
    double x[2 * kSide];
#pragma unroll
    for (unsigned k = 0; k < 2 * kSide; ++k) x[k] = value(rows[k]) - center;
#pragma unroll
    for (unsigned k = 0; k < kSide * kSide; ++k) {
      sums[k] = fma(x[k / kSide], x[kSide + k % kSide], sums[k]);
    }
  }

  __shared__ double of_warp[kProductThreads / kWarp][kSide * kSide];
#pragma unroll
  for (unsigned k = 0; k < kSide * kSide; ++k) {
    for (unsigned gap = kWarp / 2; gap > 0; gap /= 2) {
      sums[k] += __shfl_down_sync(kEveryLane, sums[k], gap);
    }
    if (lane() == 0) of_warp[threadIdx.x / kWarp][k] = sums[k];
  }
  __syncthreads();
  const std::size_t i = top + threadIdx.x / kSide;
  const std::size_t j = left + threadIdx.x % kSide;
  if (threadIdx.x >= kSide * kSide || i >= job.side || j > i || (job.diagonal && i != j)) return;
  double sum = 0;
  for (const auto& warp : of_warp) sum += warp[threadIdx.x];
  job.sum(blockIdx.y, i, j) = sum;
}

}  // namespace

void blend(cudaStream_t stream, const Recipe& recipe, std::byte* out, std::uint32_t* flawed) {
  const std::size_t size = recipe.dtype == DType::float64 ? sizeof(double) : sizeof(float);
  const std::size_t bytes = recipe.values * kBlendThreads * size;
  const bool spills = bytes > kSharedBytes;
  const std::size_t blocks = std::min((recipe.count + kBlendThreads - 1) / kBlendThreads,
                                      spills ? kMostSpillingBlocks : kMostBlocks);
  void* memory = nullptr;
  if (spills) check(cudaMallocAsync(&memory, blocks * bytes, stream), "allocate room to sort");
  const auto release = [stream](void* spill) { cudaFreeAsync(spill, stream); };
  const std::unique_ptr<void, decltype(release)> spill(memory, release);
  with_float_type(recipe.dtype, [&]<class T>(T) {
    const auto kernel = blend_kernel<T>;
    kernel<<<blocks, kBlendThreads, spills ? 0 : bytes, stream>>>(recipe, out, memory, flawed);
  });
}

void multiply(cudaStream_t stream, const gpu::Products& job) {
  const std::size_t squares = (job.side + kSide - 1) / kSide;
  const dim3 grid(job.diagonal ? squares : squares * squares, job.slices);
  with_float_type(job.dtype, [&]<class T>(T) {
    const auto kernel = multiply_kernel<T>;
    kernel<<<grid, kProductThreads, 0, stream>>>(job);
  });
}

}  // namespace libatoll::kernels::cuda
