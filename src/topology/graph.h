#pragma once

#include <optional>

#include "atoll/topology.h"

namespace libatoll::topology {

/// One step's W, by rank.
using Weights = std::vector<Neighborhood>;

/// What a Topology stands for. Its arguments have been checked, and `step` is within the period.
class Graph {
 public:
  virtual ~Graph() = default;

  virtual std::string description() const = 0;
  virtual Neighborhood at(int rank, int peers, std::int64_t step) const = 0;
  virtual int size() const { return 0; }
  virtual std::int64_t period(int /*peers*/) const { return 1; }
  virtual bool varies() const { return false; }
  /// Whether each rank's row is rank 0's, shifted.
  virtual bool is_circulant() const { return false; }

  Weights all(int peers, std::int64_t step) const;
  /// How many steps stand for all of them.
  std::int64_t sample(int peers) const;
};

/// Sums and weights that differ by no more than this are equal. It lets float32 weights pass.
inline constexpr double kTolerance = 1e-6;

/// Throws unless it is square and its rows are weights that sum to 1. Removes their rounding error.
/// `name` is the subject of the error's sentence.
Weights weights_of(const Matrix& matrix, const std::string& name);
Matrix matrix_of(const Weights& weights);

/// Whose values have reached whom, after some steps.
class Reach {
 public:
  void step(const Weights& weights);
  /// Why repeating those steps does not lead to consensus, if it does not.
  std::optional<std::string> obstacle() const;

 private:
  std::vector<std::vector<char>> holds_;  // [i][j]: rank i has some of rank j's value.
};

double spectral_gap(const Graph& graph, int peers);
/// See Topology::among.
Topology stochastic_complement(Matrix weights, std::span<const int> ranks);

}  // namespace libatoll::topology
