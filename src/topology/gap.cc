// The spectral gap, from the largest eigenvalue of what a period does to the peers' disagreement.
// Everything is in logarithms, since a long period shrinks it past the range of a double.

#include <algorithm>
#include <cmath>
#include <complex>
#include <limits>
#include <numbers>

#include "topology/graph.h"

namespace libatoll::topology {
namespace {

constexpr double kNothingLeft = -std::numeric_limits<double>::infinity();

// What a step leaves is only rounding error if it is less than this.
double log_of_share(double share) { return share < 1e-13 ? kNothingLeft : std::log(share); }

// All circulant matrices have the Fourier vectors as their eigenvectors.
double circulant_decay(const Graph& graph, int peers) {
  std::vector<double> decays(peers - 1);
  for (std::int64_t step = 0; step < graph.sample(peers); ++step) {
    const Neighborhood row = graph.at(0, peers, step);
    for (std::int64_t wave = 1; wave < peers; ++wave) {
      std::complex<double> value = row.self;
      for (const Edge& edge : row.in) {
        const auto phase = static_cast<double>(wave * edge.rank % peers);
        value += std::polar(edge.weight, 2 * std::numbers::pi * phase / peers);
      }
      decays[wave - 1] += log_of_share(std::abs(value));
    }
  }
  return std::ranges::max(decays);
}

void add_row(std::vector<double>& sum, double weight, const std::vector<double>& row) {
  for (std::size_t j = 0; weight != 0 && j < sum.size(); ++j) sum[j] += weight * row[j];
}

// Takes each column's mean away and scales the rest to norm 1. Gives the logarithm of its norm.
double normalize(Matrix& matrix) {
  std::vector<double> mean(matrix.size());
  for (const auto& row : matrix) add_row(mean, 1 / static_cast<double>(matrix.size()), row);
  double squares = 0;
  for (auto& row : matrix) {
    add_row(row, -1, mean);
    for (const double value : row) squares += value * value;
  }
  const double norm = std::sqrt(squares);
  for (auto& row : matrix) {
    // Products of smaller values would be subnormal, and slow.
    for (double& value : row) value = std::abs(value) > 1e-100 * norm ? value / norm : 0;
  }
  return log_of_share(norm);
}

// Squaring finds the spectral radius of any matrix, whether or not its eigenvalues are real.
double general_decay(const Graph& graph, int peers) {
  const Matrix zeros(peers, std::vector<double>(peers));
  Matrix power = zeros;
  for (int i = 0; i < peers; ++i) power[i][i] = 1;
  double size = normalize(power);  // The logarithm of the power's true norm.
  for (std::int64_t step = 0; step < graph.sample(peers) && size != kNothingLeft; ++step) {
    Matrix next = zeros;
    for (int i = 0; i < peers; ++i) {
      const Neighborhood row = graph.at(i, peers, step);
      add_row(next[i], row.self, power[i]);
      for (const Edge& edge : row.in) add_row(next[i], edge.weight, power[edge.rank]);
    }
    power = std::move(next);
    size += normalize(power);
  }

  double decay = 1;
  for (int squarings = 0; squarings < 48 && size != kNothingLeft; ++squarings) {
    Matrix next = zeros;
    for (int i = 0; i < peers; ++i) {
      for (int k = 0; k < peers; ++k) add_row(next[i], power[i][k], power[k]);
    }
    power = std::move(next);
    const double growth = size + normalize(power);
    size += growth;
    const double last = std::exchange(decay, std::ldexp(growth, -squarings));
    if (std::abs(decay - last) < 1e-13) break;
  }
  return size == kNothingLeft ? size : decay;
}

}  // namespace

double spectral_gap(const Graph& graph, int peers) {
  if (peers == 1) return 1;
  const double decay = (graph.is_circulant() ? circulant_decay : general_decay)(graph, peers);
  const double gap = -std::expm1(decay / static_cast<double>(graph.sample(peers)));
  return gap < 1e-13 ? 0 : gap;
}

}  // namespace libatoll::topology
