#pragma once

// The host's side of kernels/columns.h.

#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "kernels/blend.h"

namespace libatoll::kernels::cpu {

/// The recipe reads none but its first `rows` rows.
bool blend(const Recipe& recipe, std::size_t rows, std::byte* out, ThreadPool& pool);

std::vector<double> squares(DType dtype, std::span<const std::byte* const> rows,
                            const std::byte* origin, std::size_t count, ThreadPool& pool);

/// `median` is the recipe for the rows' medians. The result is a square in row-major order, with
/// one more row for the origin, of which the lower triangle counts.
std::vector<double> gram(const Recipe& median, const std::byte* origin, ThreadPool& pool);

}  // namespace libatoll::kernels::cpu
