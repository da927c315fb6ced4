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
  /// Whether the step matters, for some number of peers.
  bool varies() const;

  /// Cheap enough for every step.
  Neighborhood at(int rank, int peers, std::int64_t step = 0) const;
  Matrix matrix(int peers, std::int64_t step = 0) const;

  /// Of every step of a period, or of the first steps if there is none. Rows always sum to 1.
  bool is_symmetric(int peers) const;
  bool is_doubly_stochastic(int peers) const;
  /// One less the share of the peers' disagreement that a step leaves in the long run. For a
  /// mesh, a star or a graph of your own, its time grows with the cube of `peers`.
  double spectral_gap(int peers) const;

  /// What is left of a topology of one size when only these ranks are, in rising order. Paths
  /// through the others become edges, so it stays connected, symmetric and doubly stochastic if it
  /// was. One that fits any size stays as it is.
  Topology among(std::span<const int> ranks) const;

 private:
  std::shared_ptr<const Graph> graph_;
};

struct RingOptions {
  /// Each peer takes half from the rank before it, and nothing from the one after.
  bool directed = false;
};
struct ExponentialOptions {
  /// Each peer takes half from one of those ranks a step, in turn. A period gives the exact mean
  /// only if the number of peers is a power of two.
  bool one_peer = false;
};

// These fit any number of peers, and are doubly stochastic at every step.

/// Equal weights over a peer and the ranks before and after it.
Topology ring(RingOptions options = {});
/// Equal weights over rank r and ranks r - 1, r - 2, r - 4 and so on.
Topology exponential(ExponentialOptions options = {});
/// The Base-2 graph (arXiv 2305.11420). Peers pair up, and a period gives the exact mean.
Topology one_peer();
/// The squarest grid that the peers fill, with Metropolis weights. For a prime it is a line.
Topology mesh();
/// Rank 0 is in the middle. Metropolis weights.
Topology star();
Topology full();

/// Rows must sum to 1, every peer's values must reach every other, and W must not be periodic.
Topology from_matrix(Matrix weights);

/// `to` takes the values of `from`. An undirected edge is two of these.
struct Arc {
  int from = 0;
  int to = 0;
  double weight = 1;
};
/// If no peer takes more than 1 in all, and some peer keeps a share of its own, the weights are
/// W's. Otherwise they are strengths, and give Metropolis weights: each is divided by 1 plus the
/// larger of what leaves `from` and what reaches `to`. Either way, a peer keeps the rest.
Topology from_arcs(int peers, std::span<const Arc> arcs);

/// `weights` gives W for a number of peers and a step. It must give the same on every peer and at
/// every call, and any thread may call or destroy it. Only with a `period` can steps that never
/// reach consensus be refused.
Topology from_function(std::function<Matrix(int peers, std::int64_t step)> weights,
                       std::int64_t period = 0);

}  // namespace libatoll::topology
