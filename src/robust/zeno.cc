#include "robust/zeno.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace libatoll::robust::zeno {
namespace {

constexpr double kLongest = 1.5;
constexpr double kBarShare = 0.25;
constexpr double kShortfall = 0.1;

}  // namespace

double score(double before, double after, double length, double rho) {
  return before - after - rho * length * length;
}

std::vector<std::size_t> best(std::span<const double> scores, std::size_t drop) {
  std::vector<std::size_t> order;
  for (std::size_t i = 0; i < scores.size(); ++i) {
    if (std::isfinite(scores[i])) order.push_back(i);
  }
  std::ranges::sort(order, {}, [&](std::size_t i) { return std::pair(-scores[i], i); });
  order.resize(std::min(order.size(), scores.size() - std::min(drop, scores.size())));
  std::ranges::sort(order);
  return order;
}

bool is_usable(const Reference& reference) {
  return std::isfinite(reference.length) && std::isfinite(reference.score);
}

double clip_factor(double length, const Reference& reference) {
  const double limit = kLongest * reference.length;
  return length > limit ? limit / length : 1;
}

double bar(double length, const Reference& reference) {
  return kBarShare * std::max(reference.score, 0.0) * fullness(length, reference);
}

double fullness(double length, const Reference& reference) {
  return length < reference.length ? length / reference.length : 1;
}

Verdict judge(double length, const Reference& reference, const ScoreScaled& score_scaled) {
  if (!std::isfinite(length)) return {0, std::numeric_limits<double>::quiet_NaN(), 0, false};
  const double factor = clip_factor(length, reference);
  const double scored = score_scaled(factor);
  return {factor, scored, fullness(length, reference),
          factor * length > 0 && std::isfinite(scored) && scored > bar(length, reference)};
}

bool holds_up(double score, double trusted_score) {
  return std::isfinite(score) && score >= trusted_score - kShortfall * std::abs(trusted_score);
}

std::optional<double> settle(std::span<const Verdict> verdicts, double trusted_score,
                             const ScoreScaled& score_scaled) {
  double count = 0;
  double full = 0;
  for (const Verdict& verdict : verdicts) {
    if (!verdict.passed) continue;
    count += 1;
    full += verdict.fullness;
  }
  if (count == 0) return std::nullopt;
  if (holds_up(score_scaled(1 / count), trusted_score)) return 1 / count;
  if (full < count && holds_up(score_scaled(1 / full), trusted_score)) return 1 / full;
  return std::nullopt;
}

}  // namespace libatoll::robust::zeno
