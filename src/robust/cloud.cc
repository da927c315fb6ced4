#include "robust/cloud.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace libatoll::robust {
namespace {

constexpr int kMostIterations = 2000;
// Of a step's length, against the distance that holds half of the points.
constexpr double kTolerance = 1e-11;
// A Gram matrix cannot tell a distance under this share of the others from zero.
constexpr double kResolution = 1e-7;

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

std::vector<double> squared_distances(const Cloud& cloud, std::size_t from) {
  std::vector<double> squares(cloud.size());
  for (std::size_t j = 0; j < cloud.size(); ++j) squares[j] = cloud.squared_distance(from, j);
  return squares;
}

// The least value that more than half do not exceed.
double majority(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

// Weights in proportion to these, with none for the origin.
Weights shares(std::vector<double> pulls) {
  const double sum = std::accumulate(pulls.begin(), pulls.end(), 0.0);
  for (double& pull : pulls) pull /= sum;
  pulls.push_back(0);
  return pulls;
}

// Weiszfeld's step, from a point at these distances. It would creep near one of the cloud's points
// and stick on it, so the nearest and its copies enter exactly, as in Vardi and Zhang (2000).
Weights descend(const Cloud& cloud, const std::vector<double>& distances, double floor) {
  const auto nearest =
      static_cast<std::size_t>(std::ranges::min_element(distances) - distances.begin());
  std::vector<double> pulls(cloud.size());
  double copies = 0;
  for (std::size_t i = 0; i < cloud.size(); ++i) {
    if (cloud.squared_distance(i, nearest) <= floor * floor) {
      copies += 1;
    } else {
      pulls[i] = 1 / std::max(distances[i], floor);
    }
  }
  Weights next = shares(pulls);
  const double force =
      std::accumulate(pulls.begin(), pulls.end(), 0.0) * cloud.distances(next)[nearest];
  if (!(force > copies)) return cloud.point(nearest);
  for (double& weight : next) weight *= 1 - copies / force;
  next[nearest] = copies / force;
  return next;
}

}  // namespace

Weights Cloud::point(std::size_t index) const {
  Weights weights(gram_.size());
  weights[index] = 1;
  return weights;
}

double Cloud::squared_distance(std::size_t i, std::size_t j) const {
  return std::max(gram_[i][i] + gram_[j][j] - 2 * gram_[i][j], 0.0);
}

std::vector<double> Cloud::distances(const Weights& to) const {
  const std::vector<double> products = weigh(to, gram_);
  const double own = dot(to, products);
  std::vector<double> all(size());
  for (std::size_t i = 0; i < size(); ++i) {
    all[i] = std::sqrt(std::max(gram_[i][i] + own - 2 * products[i], 0.0));
  }
  return all;
}

// Equal points must come out at distance zero and tie exactly. So an entry is taken with its two
// points in the order of their weights, which copies share, and not of their indexes.
Cloud Cloud::of(Matrix points) const {
  points.push_back(point(size()));
  Matrix products;
  for (const Weights& weights : points) products.push_back(weigh(weights, gram_));
  Matrix gram(points.size(), std::vector<double>(points.size()));
  for (std::size_t i = 0; i < points.size(); ++i) {
    for (std::size_t j = 0; j <= i; ++j) {
      gram[i][j] = gram[j][i] =
          points[i] < points[j] ? dot(points[i], products[j]) : dot(points[j], products[i]);
    }
  }
  return Cloud(std::move(gram));
}

std::vector<double> weigh(const Weights& weights, const Matrix& rows) {
  std::vector<double> sum(rows.front().size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] == 0) continue;
    for (std::size_t j = 0; j < sum.size(); ++j) sum[j] += weights[i] * rows[i][j];
  }
  return sum;
}

std::vector<std::size_t> ranking(const std::vector<double>& values) {
  std::vector<std::size_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t i) { return std::pair(values[i], i); });
  return order;
}

Matrix nearest_mix(const Cloud& cloud, std::size_t f) {
  const std::size_t near = cloud.size() - f;
  Matrix points(cloud.size(), Weights(cloud.size() + 1));
  for (std::size_t i = 0; i < cloud.size(); ++i) {
    const std::vector<std::size_t> order = ranking(squared_distances(cloud, i));
    for (std::size_t k = 0; k < near; ++k) points[i][order[k]] = 1 / static_cast<double>(near);
  }
  return points;
}

Matrix adaptive_clip(const Cloud& cloud, std::size_t f) {
  const std::size_t n = cloud.size();
  const std::vector<double> lengths = cloud.distances(cloud.point(n));
  const double limit = lengths[ranking(lengths)[n - 1 - 2 * f * (n - f) / n]];
  Matrix points(n, Weights(n + 1));
  for (std::size_t i = 0; i < n; ++i) {
    points[i][i] = lengths[i] > limit ? limit / lengths[i] : 1;
    points[i][n] = 1 - points[i][i];
  }
  return points;
}

// The nearest is the point itself. With f = 0 and under four points, one other still counts.
std::vector<double> krum_scores(const Cloud& cloud, std::size_t f) {
  const std::size_t n = cloud.size();
  const auto near = static_cast<std::ptrdiff_t>(std::min(n, std::max<std::size_t>(n - f - 1, 2)));
  std::vector<double> scores(n);
  for (std::size_t i = 0; i < n; ++i) {
    std::vector<double> squares = squared_distances(cloud, i);
    std::ranges::sort(squares);
    scores[i] = std::accumulate(squares.begin(), squares.begin() + near, 0.0);
  }
  return scores;
}

Weights geometric_median(const Cloud& cloud) {
  const std::size_t n = cloud.size();
  std::vector<double> pulls(n);
  for (std::size_t i = 0; i < n; ++i) {
    const double reach = std::sqrt(majority(squared_distances(cloud, i)));
    if (reach == 0) return cloud.point(i);
    pulls[i] = 1 / reach;
  }
  const double scale = 1 / std::ranges::max(pulls);

  // No point, however far out, moves this start by more than a few times the scale.
  Weights median = shares(pulls);
  for (int iteration = 0; iteration < kMostIterations; ++iteration) {
    const std::vector<double> distances = cloud.distances(median);
    Weights next = descend(cloud, distances, kResolution * scale);
    double step = 0;
    for (std::size_t i = 0; i < n; ++i) step += std::abs(next[i] - median[i]) * distances[i];
    median = std::move(next);
    if (step <= kTolerance * scale) break;
  }
  return median;
}

Weights centered_clip(Weights center, const std::vector<double>& distances, double radius) {
  const auto n = static_cast<double>(distances.size());
  const auto share = [&](double distance) { return distance > radius ? radius / distance : 1; };
  double stays = 0;
  for (const double distance : distances) stays += 1 - share(distance);
  for (double& weight : center) weight *= stays / n;
  for (std::size_t i = 0; i < distances.size(); ++i) center[i] += share(distances[i]) / n;
  return center;
}

}  // namespace libatoll::robust
