// Checks of a matrix that a user gave.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "topology/graph.h"

namespace libatoll::topology {
namespace {

double row_sum(const Matrix& matrix, std::size_t i, const std::string& name) {
  const std::vector<double>& row = matrix[i];
  if (row.size() != matrix.size()) {
    throw std::invalid_argument(
        fmt::format("{} is not square: it has {} rows, and row {} has {} weights", name,
                    matrix.size(), i, row.size()));
  }
  double sum = 0;
  for (std::size_t j = 0; j < row.size(); ++j) {
    if (!std::isfinite(row[j]) || row[j] < 0) {
      throw std::invalid_argument(fmt::format("{} has a weight that is {}: W[{}][{}] is {}", name,
                                              std::isfinite(row[j]) ? "negative" : "not finite", i,
                                              j, row[j]));
    }
    sum += row[j];
  }
  if (std::abs(sum - 1) > kTolerance) {
    throw std::invalid_argument(fmt::format(
        "{} is not stochastic: each row must sum to 1, and row {} sums to {:.9g}", name, i, sum));
  }
  return sum;
}

// The fewest hops from rank 0 to each, or -1.
std::vector<int> hops(int peers, const auto& linked) {
  std::vector<int> found(peers, -1);
  found[0] = 0;
  std::vector<int> queue{0};
  for (std::size_t next = 0; next < queue.size(); ++next) {
    const int from = queue[next];
    for (int to = 0; to < peers; ++to) {
      if (found[to] >= 0 || !linked(from, to)) continue;
      found[to] = found[from] + 1;
      queue.push_back(to);
    }
  }
  return found;
}

}  // namespace

Weights weights_of(const Matrix& matrix, const std::string& name) {
  if (matrix.empty()) throw std::invalid_argument(name + " is empty");
  const int peers = static_cast<int>(matrix.size());
  Weights weights(peers);
  for (int i = 0; i < peers; ++i) {
    // An error of float32's size would add up over a run. One of float64's is left, with the bits.
    const double sum = row_sum(matrix, i, name);
    const double scale = std::abs(sum - 1) > 1e-12 ? 1 / sum : 1;
    weights[i].self = matrix[i][i] * scale;
    for (int j = 0; j < peers; ++j) {
      if (j == i || matrix[i][j] == 0) continue;
      weights[i].in.push_back({j, matrix[i][j] * scale});
      weights[j].out.push_back({i, matrix[i][j] * scale});
    }
  }
  return weights;
}

Matrix matrix_of(const Weights& weights) {
  Matrix matrix(weights.size(), std::vector<double>(weights.size()));
  for (std::size_t i = 0; i < weights.size(); ++i) {
    matrix[i][i] = weights[i].self;
    for (const Edge& edge : weights[i].in) matrix[i][edge.rank] = edge.weight;
  }
  return matrix;
}

void Reach::step(const Weights& weights) {
  const std::size_t peers = weights.size();
  std::vector next(peers, std::vector<char>(peers));
  const auto take = [&](std::size_t to, std::size_t from) {
    if (holds_.empty()) {
      next[to][from] = 1;
    } else {
      std::ranges::transform(next[to], holds_[from], next[to].begin(), std::bit_or<char>());
    }
  };
  for (std::size_t i = 0; i < peers; ++i) {
    if (weights[i].self > 0) take(i, i);
    for (const Edge& edge : weights[i].in) take(i, edge.rank);
  }
  holds_ = std::move(next);
}

std::optional<std::string> Reach::obstacle() const {
  const int peers = static_cast<int>(holds_.size());
  const auto ahead = hops(peers, [&](int from, int to) { return holds_[to][from] != 0; });
  const auto back = hops(peers, [&](int from, int to) { return holds_[from][to] != 0; });
  for (int rank = 0; rank < peers; ++rank) {
    if (ahead[rank] >= 0 && back[rank] >= 0) continue;
    return fmt::format("it is disconnected, and the values of rank {} never reach rank {}",
                       ahead[rank] < 0 ? 0 : rank, ahead[rank] < 0 ? rank : 0);
  }
  int cycle = 0;
  for (int to = 0; to < peers && cycle != 1; ++to) {
    for (int from = 0; from < peers; ++from) {
      if (holds_[to][from] != 0) cycle = std::gcd(cycle, ahead[from] + 1 - ahead[to]);
    }
  }
  if (cycle == 1) return std::nullopt;
  return fmt::format(
      "it is periodic, and values go round in {} turns without mixing; give a peer some weight of "
      "its own",
      cycle);
}

}  // namespace libatoll::topology
