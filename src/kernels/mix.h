#pragma once

#include <cstddef>
#include <span>

#include "kernels/numbers.h"

namespace libatoll::kernels {

/// weight * (plus[i] - minus[i]). A null `minus` stands for zeros.
struct Difference {
  const float* plus;
  const float* minus;
  float weight;
};

/// out[i] = base[i] + the sum of the differences, in host memory. A null `base` stands for zeros,
/// `out` may be any of the inputs, and `count` is a multiple of kBlock. Gives the result's peak.
///
/// The differences are added up first. So peers that agree stay exactly where they are, and what
/// one of a pair gains the other loses.
Magnitude add_differences(const float* base, std::span<const Difference> differences, float* out,
                          std::size_t count);

}  // namespace libatoll::kernels
