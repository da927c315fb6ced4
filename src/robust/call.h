#pragma once

#include <span>

#include "atoll/tensor.h"
#include "kernels/columns.h"

namespace libatoll::robust {

/// Throws std::invalid_argument unless `out` is floating, and the updates are like it and apart
/// from it.
kernels::Rows rows_of(std::span<const TensorView> updates, const TensorView& out);

inline std::size_t threads_for(std::size_t wanted) { return wanted > 0 ? wanted : usable_cores(); }

}  // namespace libatoll::robust
