#pragma once

// The distance rules, which see updates only through their inner products.

#include <cstddef>
#include <vector>

#include "kernels/columns.h"

namespace libatoll::robust {

using kernels::Matrix;

/// A point, as a weight for each of a cloud's points and last for its origin. They add up to one,
/// so it does not matter what the Gram matrix was centered on.
using Weights = std::vector<double>;

/// Some points and an origin, which is the Gram matrix's last row.
class Cloud {
 public:
  explicit Cloud(Matrix gram) : gram_(std::move(gram)) {}

  std::size_t size() const { return gram_.size() - 1; }
  /// Point `index`, or the origin for size().
  Weights point(std::size_t index) const;

  double squared_distance(std::size_t i, std::size_t j) const;
  /// From each point to this one.
  std::vector<double> distances(const Weights& to) const;
  /// The cloud of these points, with the same origin.
  Cloud of(Matrix points) const;

 private:
  Matrix gram_;
};

/// The sum of the rows, each times its weight.
std::vector<double> weigh(const Weights& weights, const Matrix& rows);

/// The indexes by rising value, and among equal values by rising index.
std::vector<std::size_t> ranking(const std::vector<double>& values);

/// The pre-steps give a new point for each one.
Matrix nearest_mix(const Cloud& cloud, std::size_t f);
Matrix adaptive_clip(const Cloud& cloud, std::size_t f);

std::vector<double> krum_scores(const Cloud& cloud, std::size_t f);
Weights geometric_median(const Cloud& cloud);
/// One iteration, from a center and the points' distances to it.
Weights centered_clip(Weights center, const std::vector<double>& distances, double radius);

}  // namespace libatoll::robust
