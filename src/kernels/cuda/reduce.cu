#include "kernels/cuda/launches.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/warp.cuh"
#include "kernels/fold.h"

namespace libatoll::kernels::cuda {
namespace {

constexpr unsigned kThreads = 256;
constexpr std::size_t kVectorBytes = 16;
constexpr std::size_t kFewInputs = 64;

// A few pointers travel with the launch; more need memory on the device.
struct Inputs {
  std::size_t count;
  const std::byte* const* many;
  const std::byte* few[kFewInputs];
};

template <class T>
struct alignas(kVectorBytes) Vector {
  static constexpr unsigned kSize = kVectorBytes / sizeof(T);
  T at[kSize];
};

// The first `vectors` threads take a vector each, and the others one of the remaining elements.
template <class T, Op kOp>
__global__ void reduce_kernel(const __grid_constant__ Inputs inputs, std::byte* out,
                              std::size_t vectors, std::size_t count) {
  constexpr unsigned kSize = Vector<T>::kSize;
  const auto array = [&](std::size_t k) { return inputs.many ? inputs.many[k] : inputs.few[k]; };
  const std::size_t thread = std::size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread >= vectors) {
    const std::size_t i = vectors * kSize + (thread - vectors);
    const auto input = [&](std::size_t k) { return read_any<T>(array(k), i); };
    if (i < count) write_any(fold_all<T, kOp>(inputs.count, input), out, i);
    return;
  }

  Accumulator<T> folded[kSize];
  Vector<T> vector = reinterpret_cast<const Vector<T>*>(array(0))[thread];
  for (unsigned i = 0; i < kSize; ++i) folded[i] = to_accumulator(vector.at[i]);
#pragma unroll 1
  for (std::size_t k = 1; k < inputs.count; ++k) {
    vector = reinterpret_cast<const Vector<T>*>(array(k))[thread];
    for (unsigned i = 0; i < kSize; ++i)
      folded[i] = fold<kOp>(folded[i], to_accumulator(vector.at[i]));
  }
#pragma unroll
  for (unsigned i = 0; i < kSize; ++i) {
    vector.at[i] = finish_fold<T, kOp>(folded[i], inputs.count, [&](std::size_t k) {
      return reinterpret_cast<const T*>(array(k))[thread * kSize + i];
    });
  }
  reinterpret_cast<Vector<T>*>(out)[thread] = vector;
}

}  // namespace

void reduce(cudaStream_t stream, DType dtype, Op op, std::span<const std::byte* const> arrays,
            std::byte* out, std::size_t count) {
  Inputs inputs{arrays.size()};
  const auto release = [stream](void* memory) { cudaFreeAsync(memory, stream); };
  std::unique_ptr<void, decltype(release)> table(nullptr, release);
  if (arrays.size() <= kFewInputs) {
    std::copy(arrays.begin(), arrays.end(), inputs.few);
  } else {
    void* memory = nullptr;
    check(cudaMallocAsync(&memory, arrays.size_bytes(), stream), "allocate a reduction's inputs");
    table.reset(memory);
    // The source is not pinned, so it has been read when the call returns.
    const std::vector<const std::byte*> pageable(arrays.begin(), arrays.end());
    check(cudaMemcpyAsync(memory, pageable.data(), arrays.size_bytes(), cudaMemcpyDefault, stream),
          "copy a reduction's inputs");
    inputs.many = static_cast<const std::byte* const*>(memory);
  }

  auto addresses = reinterpret_cast<std::uintptr_t>(out);
  for (const std::byte* array : arrays) addresses |= reinterpret_cast<std::uintptr_t>(array);
  with_reduction(dtype, op, [&]<class T, Op kOp>(T, OpConstant<kOp>) {
    const std::size_t vectors = addresses % kVectorBytes == 0 ? count / Vector<T>::kSize : 0;
    const std::size_t threads = vectors + (count - vectors * Vector<T>::kSize);
    const auto kernel = reduce_kernel<T, kOp>;
    kernel<<<(threads + kThreads - 1) / kThreads, kThreads, 0, stream>>>(inputs, out, vectors,
                                                                         count);
  });
}

}  // namespace libatoll::kernels::cuda
