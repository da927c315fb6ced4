#pragma once

// Floating values in host memory, of any alignment, from one form to another. Every result has the
// same bits on every processor, but for the payloads of NaNs.

#include <cstddef>
#include <span>

#include "kernels/layout.h"

namespace libatoll::kernels {

/// to[i] = from[i] / divisor, in float32 unless both are float64. `to` may be `from`, if the dtypes
/// are equal.
void convert(DType from_dtype, const std::byte* from, DType to_dtype, std::byte* to,
             std::size_t count, double divisor = 1);

/// The largest absolute value, which is infinity if any is not finite.
double peak(DType dtype, const std::byte* values, std::size_t count);

/// Writes the blocks of a segment, which lie in the chunk, as the codec has them. It is not
/// topk, which needs a Replica.
void encode(const Segment& values, const Chunk& chunk, std::byte* wire);
void decode(const Chunk& chunk, const std::byte* wire, const Segment& values);
/// Writes `start` plus `factor` times the decoded values to a segment, and says whether that is
/// finite in float32. `start` holds the segment's whole blocks, and may be its own memory.
bool displace(const float* start, double factor, const Chunk& chunk, const std::byte* wire,
              const Segment& to, bool past_cache);
/// The sum of the squares of the decoded values, to the precision of float32 but in the range of
/// float64. Its last bits depend on the processor.
double square_sum(const Chunk& chunk, const std::byte* wire);
/// Encodes the weighted sum of encoded chunks. `wire` is none of them.
void combine(std::span<const std::byte* const> inputs, std::span<const float> weights,
             const Chunk& chunk, std::byte* wire);

}  // namespace libatoll::kernels
