#pragma once

// Arithmetic down the columns of a few long rows, on the host or a GPU. Each call is done when it
// returns. Sums are in float64, and no result depends on the number of threads.

#include <cstddef>
#include <vector>

#include "kernels/device.h"

namespace libatoll::kernels {

/// Floating arrays of `count` values each, of any alignment.
struct Rows {
  DType dtype = DType::float32;
  std::size_t count = 0;
  Place place;
  std::vector<const std::byte*> data;
};

using Matrix = std::vector<std::vector<double>>;

/// What the calls reuse. One thread has it at a time.
struct Workspace {
  explicit Workspace(ThreadPool& threads) : pool(threads) {}

  ThreadPool& pool;
  Reusable scratch{allocate_scratch};
  Reusable center{allocate_scratch};
  Reusable pinned{allocate_pinned};
};

struct Blend {
  /// Each of these weighs the rows, and gives one value in every column. A row of weight zero is
  /// not read, and weights past the last row are for zeros. With none, the values are the rows'
  /// own.
  Matrix mix;
  /// This many of a column's least values are left out, and as many of its greatest.
  std::size_t trim = 0;
  /// Adds so many sample standard deviations of the rest to their mean.
  double deviations = 0;
};

/// Writes the mean of each column's values, with the same bits on every processor. `out` may be one
/// of the rows. Returns false if a value or a result is not finite; if trimmed, such a column is
/// undefined.
bool blend(const Rows& rows, const Blend& how, std::byte* out, Workspace& workspace);

/// Each row's squared distance from the row `origin`, or from zero if that is null.
std::vector<double> squares(const Rows& rows, const std::byte* origin, Workspace& workspace);

/// The inner products of the rows, and last of `origin`, after a center is taken from all. That is
/// each column's median, so a minority of huge rows costs the others no precision; or zero, where
/// that is about as precise. Equal rows get equal entries. The last bits of these and of squares()
/// depend on the processor. A value that is not finite shows on the diagonal, and may spoil the
/// rest.
Matrix gram(const Rows& rows, const std::byte* origin, Workspace& workspace);

/// Whether each row is free of NaN and infinity.
std::vector<bool> finite_rows(const Rows& rows, Workspace& workspace);

}  // namespace libatoll::kernels
