#pragma once

// Each of these queues one kernel on the current GPU. gpu/module.h says what they compute.

#include <cuda_runtime_api.h>

#include "kernels/gpu/module.h"

namespace libatoll::kernels::cuda {

using gpu::Model;

void capture(cudaStream_t stream, const Model& model);
void restore(cudaStream_t stream, const Model& model);
void compare(cudaStream_t stream, const Model& model, std::uint32_t* differs);
void digest(cudaStream_t stream, const Model& model, Digests* digests);
void encode(cudaStream_t stream, const Model& model, std::size_t first, std::size_t end,
            std::byte* wire, Magnitude* peaks);
void combine(cudaStream_t stream, const Model& model, const gpu::Terms& terms, std::size_t first,
             std::size_t end, std::byte* wire, Magnitude* peaks);
void apply(cudaStream_t stream, const Model& model, const OuterStep& step, const std::byte* wire,
           Digests* digests);
void reduce(cudaStream_t stream, DType dtype, Op op, std::span<const std::byte* const> inputs,
            std::byte* out, std::size_t count);
void blend(cudaStream_t stream, const Recipe& recipe, std::byte* out, std::uint32_t* flawed);
void multiply(cudaStream_t stream, const gpu::Products& job);

}  // namespace libatoll::kernels::cuda
