#pragma once

#include "kernels/sparse.h"

namespace libatoll::kernels::cpu {

/// Writes the Picks of a topk update for the tiles of blocks `first` to `end`, and their next
/// feedback. Returns the peak before rounding; unless that is finite, both are junk. `shared`
/// points to block 0.
Magnitude sparsify(std::span<const Segment> parameters, std::size_t first, std::size_t end,
                   const float* shared, const Feedback& feedback, std::byte* picks);

}  // namespace libatoll::kernels::cpu
