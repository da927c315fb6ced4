#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "topology/graph.h"

namespace libatoll::topology {
namespace {

void check_peers(const Graph& graph, int peers) {
  if (peers < 1) {
    throw std::invalid_argument(fmt::format("a topology needs at least 1 peer, not {}", peers));
  }
  if (graph.size() != 0 && graph.size() != peers) {
    throw std::invalid_argument(
        fmt::format("this topology is for {} peers, not {}; the built-in ones and from_function "
                    "fit any number",
                    graph.size(), peers));
  }
}

std::int64_t within_period(const Graph& graph, int peers, std::int64_t step) {
  check_peers(graph, peers);
  if (step < 0) throw std::invalid_argument(fmt::format("step must be at least 0, not {}", step));
  const std::int64_t period = graph.period(peers);
  return period == 0 ? step : step % period;
}

bool always(const Graph& graph, int peers, bool (*holds)(const Neighborhood&)) {
  check_peers(graph, peers);
  for (std::int64_t step = 0; step < graph.sample(peers); ++step) {
    for (int rank = 0; rank < (graph.is_circulant() ? 1 : peers); ++rank) {
      if (!holds(graph.at(rank, peers, step))) return false;
    }
  }
  return true;
}

}  // namespace

Weights Graph::all(int peers, std::int64_t step) const {
  Weights weights(peers);
  for (int rank = 0; rank < peers; ++rank) weights[rank] = at(rank, peers, step);
  return weights;
}

std::int64_t Graph::sample(int peers) const {
  const std::int64_t steps = period(peers);
  return steps == 0 ? 64 : steps;
}

std::string Topology::description() const { return graph_->description(); }
bool Topology::varies() const { return graph_->varies(); }
int Topology::size() const { return graph_->size(); }

std::int64_t Topology::period(int peers) const {
  check_peers(*graph_, peers);
  return graph_->period(peers);
}

Neighborhood Topology::at(int rank, int peers, std::int64_t step) const {
  step = within_period(*graph_, peers, step);
  if (rank < 0 || rank >= peers) {
    throw std::invalid_argument(fmt::format("there is no rank {} among {} peers", rank, peers));
  }
  return graph_->at(rank, peers, step);
}

Matrix Topology::matrix(int peers, std::int64_t step) const {
  return matrix_of(graph_->all(peers, within_period(*graph_, peers, step)));
}

bool Topology::is_symmetric(int peers) const {
  return always(*graph_, peers, [](const Neighborhood& row) {
    return std::ranges::equal(row.in, row.out, [](const Edge& a, const Edge& b) {
      return a.rank == b.rank && std::abs(a.weight - b.weight) <= kTolerance;
    });
  });
}

bool Topology::is_doubly_stochastic(int peers) const {
  return always(*graph_, peers, [](const Neighborhood& row) {
    double sum = row.self;
    for (const Edge& edge : row.out) sum += edge.weight;
    return std::abs(sum - 1) <= kTolerance;
  });
}

double Topology::spectral_gap(int peers) const {
  check_peers(*graph_, peers);
  return topology::spectral_gap(*graph_, peers);
}

Topology Topology::among(std::span<const int> ranks) const {
  const int peers = size();
  if (peers == 0) return *this;
  if (ranks.empty() || ranks.front() < 0 || ranks.back() >= peers ||
      std::ranges::adjacent_find(ranks, std::greater_equal()) != ranks.end()) {
    throw std::invalid_argument(
        fmt::format("among needs one or more ranks below {}, in rising order", peers));
  }
  return std::ssize(ranks) == peers ? *this : stochastic_complement(matrix(peers), ranks);
}

}  // namespace libatoll::topology
