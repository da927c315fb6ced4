// The graphs that users give.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>

#include "base/hash.h"
#include "topology/graph.h"

namespace libatoll::topology {
namespace {

std::optional<std::string> obstacle_in(const Weights& weights) {
  Reach reach;
  reach.step(weights);
  return reach.obstacle();
}

class Fixed final : public Graph {
 public:
  Fixed(const Matrix& matrix, const std::string& name) : weights_(weights_of(matrix, name)) {
    if (const auto obstacle = obstacle_in(weights_)) {
      throw std::invalid_argument(fmt::format("{} cannot reach consensus: {}", name, *obstacle));
    }
    // Peers that each compute a matrix may differ in its last bits, and still mean the same.
    std::vector<float> rounded;
    for (const auto& row : matrix) {
      for (const double weight : row) rounded.push_back(static_cast<float>(std::abs(weight)));
    }
    description_ = fmt::format("from_matrix({0} x {0}, {1:08x})", matrix.size(),
                               hash(std::as_bytes(std::span{rounded})) >> 32);
  }

  std::string description() const override { return description_; }
  int size() const override { return static_cast<int>(weights_.size()); }
  Neighborhood at(int rank, int, std::int64_t) const override { return weights_[rank]; }

 private:
  Weights weights_;
  std::string description_;
};

class Computed final : public Graph {
 public:
  Computed(std::function<Matrix(int, std::int64_t)> function, std::int64_t period)
      : function_(std::move(function)), period_(period) {}

  std::string description() const override {
    return period_ == 0 ? "from_function()" : fmt::format("from_function(period={})", period_);
  }
  std::int64_t period(int) const override { return period_; }
  bool varies() const override { return period_ != 1; }
  Neighborhood at(int rank, int peers, std::int64_t step) const override {
    if (period_ > 0) check_period(peers);
    return (*get(peers, step))[rank];
  }

 private:
  static constexpr std::size_t kMostCached = std::size_t{1} << 21;  // Ranks and edges.

  void check_period(int peers) const {
    if (const std::lock_guard lock(mutex_); checked_.contains(peers)) return;
    Reach reach;
    for (std::int64_t step = 0; step < period_; ++step) reach.step(*get(peers, step));
    if (const auto obstacle = reach.obstacle()) {
      throw std::invalid_argument(fmt::format("{} cannot reach consensus on {} peers: {}",
                                              description(), peers, *obstacle));
    }
    const std::lock_guard lock(mutex_);
    checked_.insert(peers);
  }

  std::shared_ptr<const Weights> get(int peers, std::int64_t step) const {
    const std::pair key{peers, step};
    if (const std::lock_guard lock(mutex_); cache_.contains(key)) return cache_.at(key);

    const Matrix matrix = function_(peers, step);
    const std::string name = fmt::format("the function's matrix for step {}", step);
    if (std::ssize(matrix) != peers) {
      throw std::invalid_argument(
          fmt::format("{} has {} rows, and there are {} peers", name, matrix.size(), peers));
    }
    auto weights = std::make_shared<const Weights>(weights_of(matrix, name));

    const std::lock_guard lock(mutex_);
    if (cached_ > kMostCached || (period_ == 0 && std::ssize(cache_) > 2 * sample(peers))) {
      cache_.clear();
      cached_ = 0;
    }
    for (const Neighborhood& row : *weights) cached_ += 1 + row.in.size();
    cache_.emplace(key, weights);
    return weights;
  }

  std::function<Matrix(int, std::int64_t)> function_;
  std::int64_t period_;

  // Guards what follows. It is not held around the function, which may wait for Python's lock.
  mutable std::mutex mutex_;
  mutable std::set<int> checked_;
  mutable std::map<std::pair<int, std::int64_t>, std::shared_ptr<const Weights>> cache_;
  mutable std::size_t cached_ = 0;
};

void check_arc(const Arc& arc, int peers) {
  if (std::min(arc.from, arc.to) < 0 || std::max(arc.from, arc.to) >= peers) {
    throw std::invalid_argument(
        fmt::format("the edge from {} to {} is not among {} peers", arc.from, arc.to, peers));
  }
  if (!std::isfinite(arc.weight) || arc.weight < 0) {
    throw std::invalid_argument(
        fmt::format("the edge from {} to {} weighs {}; a weight must be finite and not negative",
                    arc.from, arc.to, arc.weight));
  }
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param)
Topology from_matrix(Matrix weights) {
  return Topology(std::make_shared<Fixed>(weights, "the matrix"));
}

Topology from_arcs(int peers, std::span<const Arc> arcs) {
  if (peers < 1) throw std::invalid_argument("the graph is empty");
  std::vector<double> own(peers);
  std::vector<double> in(peers);
  std::vector<double> out(peers);
  for (const Arc& arc : arcs) {
    check_arc(arc, peers);
    (arc.from == arc.to ? own : in)[arc.to] += arc.weight;
    if (arc.from != arc.to) out[arc.from] += arc.weight;
  }
  bool shares = std::ranges::min(in) < 1 - kTolerance;
  for (int rank = 0; rank < peers; ++rank) shares &= own[rank] + in[rank] <= 1 + kTolerance;

  Matrix matrix(peers, std::vector<double>(peers));
  std::vector<double> taken(peers);
  for (const Arc& arc : arcs) {
    if (arc.from == arc.to) continue;
    const double weight = arc.weight / (shares ? 1 : 1 + std::max(out[arc.from], in[arc.to]));
    matrix[arc.to][arc.from] += weight;
    taken[arc.to] += weight;
  }
  for (int rank = 0; rank < peers; ++rank) matrix[rank][rank] = std::max(0.0, 1 - taken[rank]);
  return Topology(std::make_shared<Fixed>(matrix, "the graph"));
}

Topology from_function(std::function<Matrix(int, std::int64_t)> weights, std::int64_t period) {
  if (!weights) throw std::invalid_argument("from_function needs a function");
  if (period < 0) throw std::invalid_argument("a period cannot be negative");
  return Topology(std::make_shared<Computed>(std::move(weights), period));
}

// One rank at a time hands its row to those who took from it. No step subtracts, so small weights
// stay accurate (Grassmann, Taksar and Heyman).
Topology stochastic_complement(Matrix weights, std::span<const int> ranks) {
  const int peers = static_cast<int>(weights.size());
  for (int gone = 0; gone < peers; ++gone) {
    if (std::ranges::binary_search(ranks, gone)) continue;
    std::vector<double> onward = std::exchange(weights[gone], std::vector<double>(peers));
    onward[gone] = 0;
    double total = 0;
    for (const double weight : onward) total += weight;
    for (std::vector<double>& row : weights) {
      const double taken = std::exchange(row[gone], 0);
      for (int j = 0; taken > 0 && j < peers; ++j) row[j] += taken * onward[j] / total;
    }
  }
  Matrix left;
  for (const int i : ranks) {
    std::vector<double>& row = left.emplace_back();
    for (const int j : ranks) row.push_back(weights[i][j]);
  }
  // The paths that went may have been what kept it from being periodic.
  const std::string name = "what is left of the matrix";
  if (obstacle_in(weights_of(left, name))) {
    for (std::size_t i = 0; i < left.size(); ++i) {
      for (double& weight : left[i]) weight /= 2;
      left[i][i] += 0.5;
    }
  }
  return Topology(std::make_shared<Fixed>(left, name));
}

}  // namespace libatoll::topology
