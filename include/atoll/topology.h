#pragma once

// Graphs with mixing weights. One step of mixing is y[i] = sum(W[i][j] * x[j]).

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "atoll/namespace.h"

namespace libatoll::topology {

using Matrix = std::vector<std::vector<double>>;

struct Edge {
  int rank = 0;
  double weight = 0;
};

/// One rank's row and column of W. Edges are in rank order, and none is to itself or of weight 0.
struct Neighborhood {
  double self = 1;
  std::vector<Edge> in;   ///< W[rank][j]: whose values it takes.
  std::vector<Edge> out;  ///< W[j][rank]: who takes its values.
};

class Graph;

/// A value that any threads may use at once. Calls throw std::invalid_argument, with the reason,
/// for a number of peers that it does not fit or on which it cannot reach consensus.
class Topology {
 public:
  explicit Topology(std::shared_ptr<const Graph> graph) : graph_(std::move(graph)) {}

  /// Such as "ring()". Equal topologies have equal texts.
  std::string description() const;
  /// The one number of peers that it fits, or 0 if it fits any.
  int size() const;
  /// After how many steps it repeats. 0 if that is not known.
  std::int64_t period(int peers) const;

  /// Cheap enough for every step.
  Neighborhood at(int rank, int peers, std::int64_t step = 0) const;
  Matrix matrix(int peers, std::int64_t step = 0) const;

  /// Of every step of a period, or of the first steps if there is none. Rows always sum to 1.
  bool is_symmetric(int peers) const;
  bool is_doubly_stochastic(int peers) const;
  /// One less the share of the peers' disagreement that a step leaves in the long run.
  double spectral_gap(int peers) const;

  /// What is left of a topology of one size when only these ranks are, in rising order. Paths
  /// through the others become edges, so it stays connected, symmetric and doubly stochastic if it
  /// was. One that fits any size stays as it is.
  Topology among(std::span<const int> ranks) const;

 private:
  std::shared_ptr<const Graph> graph_;
};

Topology ring();
Topology exponential();
Topology one_peer();
Topology mesh();
Topology star();
Topology full();
Topology from_matrix(Matrix weights);
/// `weights` gives W for a number of peers and a step.
Topology from_function(std::function<Matrix(int peers, std::int64_t step)> weights,
                       std::int64_t period = 0);

}  // namespace libatoll::topology
