#pragma once

#include <cstddef>
#include <span>

#include "atoll/tensor.h"

namespace libatoll::kernels {

struct Addend {
  const std::byte* values;
  double weight;
};

/// out[i] = the sum of weight * values[i], over floating values in host memory of any alignment.
/// It adds in the order given, in float32 or for float64 in that, so every processor gets the same
/// bits, but for the payloads of NaNs. There is at least one term, and `out` may be any of them.
/// `cold` says that it will not be read soon.
void weighted_sum(DType dtype, std::span<const Addend> terms, std::byte* out, std::size_t count,
                  bool cold = false);

}  // namespace libatoll::kernels
