#pragma once

// The arithmetic of atoll.faults.

#include <cstddef>
#include <span>

#include "atoll/tensor.h"

namespace libatoll::robust {

/// out = the weighted sum of the updates, whatever they hold. `threads` is as in Context.
void weighted_sum(std::span<const TensorView> updates, std::span<const double> weights,
                  const TensorView& out, std::size_t threads);

/// out = each coordinate's mean plus so many sample standard deviations, of two updates or more.
void shifted_mean(std::span<const TensorView> updates, double deviations, const TensorView& out,
                  std::size_t threads);

/// The root mean square of a floating tensor's values, or 0 if it has none.
double typical_size(const TensorView& update, std::size_t threads);

}  // namespace libatoll::robust
