#pragma once

#include <cstddef>
#include <span>

#include "atoll/tensor.h"
#include "base/thread_pool.h"

namespace libatoll::kernels {

/// out[i] = op(inputs[0][i], inputs[1][i], ...) over host memory of any alignment, folded in the
/// order given, so that every processor gets the same bits. `out` may be one of the inputs.
///
/// - 16-bit floats accumulate in a wider type and round once. A mean of any floating type neither
///   overflows nor flushes to zero where the true mean would not.
/// - min and max propagate NaN. Integer sums and products wrap. For bool, sum and max are "or",
///   and prod and min are "and". The mean of a type that is not floating is not defined.
///
/// Uses the pool only where the work is large enough to gain from it.
void reduce(DType dtype, Op op, std::span<const std::byte* const> inputs, std::byte* out,
            std::size_t count, ThreadPool& pool);

/// memcpy for a destination that will not be read soon: it bypasses the cache.
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes);

}  // namespace libatoll::kernels
