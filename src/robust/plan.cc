#include "robust/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "kernels/cpu/float_mode.h"
#include "robust/cloud.h"

namespace libatoll::robust {
namespace {

using Indexes = std::vector<std::size_t>;

// Sums of many squares up to this stay finite.
constexpr double kLargestSquare = 1e300;

kernels::Rows select(const kernels::Rows& rows, const Indexes& wanted) {
  kernels::Rows some{rows.dtype, rows.count, rows.place, {}};
  for (const std::size_t index : wanted) some.data.push_back(rows.data.at(index));
  return some;
}

// Where entry (i, j) is among the measures of n updates, for j <= i <= n.
std::size_t entry(std::size_t n, std::size_t i, std::size_t j) { return n + i * (i + 1) / 2 + j; }

// Fills in the measures of some updates, and says whether they are finite.
bool measure_some(Needs wanted, const Shard& shard, Indexes some, Measures& measures,
                  kernels::Workspace& workspace) {
  const std::size_t n = shard.updates.data.size();
  const kernels::Rows rows = select(shard.updates, some);
  if (wanted == Needs::lengths) {
    const std::vector<double> squares = kernels::squares(rows, shard.center, workspace);
    for (std::size_t i = 0; i < some.size(); ++i) measures[n + some[i]] = squares[i];
  } else if (!some.empty()) {
    const Matrix gram = kernels::gram(rows, shard.center, workspace);
    some.push_back(n);
    for (std::size_t i = 0; i < some.size(); ++i) {
      for (std::size_t j = 0; j <= i; ++j) measures[entry(n, some[i], some[j])] = gram[i][j];
    }
  }
  return std::ranges::all_of(measures, [](double x) { return std::isfinite(x); });
}

bool is_usable(Needs wanted, std::size_t n, std::span<const double> measures, std::size_t i) {
  if (measures[i] != 0) return false;
  if (wanted == Needs::nothing) return true;
  return measures[wanted == Needs::gram ? entry(n, i, i) : n + i] <= kLargestSquare;
}

// With lengths alone the matrix is centered on the origin, and nothing reads off its diagonal.
Cloud cloud_of(Needs wanted, std::size_t n, std::span<const double> measures, Indexes usable) {
  Matrix gram(usable.size() + 1, std::vector<double>(usable.size() + 1));
  if (wanted == Needs::lengths) {
    for (std::size_t i = 0; i < usable.size(); ++i) gram[i][i] = measures[n + usable[i]];
  } else if (wanted == Needs::gram) {
    usable.push_back(n);
    for (std::size_t i = 0; i < usable.size(); ++i) {
      for (std::size_t j = 0; j <= i; ++j) {
        gram[i][j] = gram[j][i] = measures[entry(n, usable[i], usable[j])];
      }
    }
    if (!(gram.back().back() <= kLargestSquare)) {
      throw std::invalid_argument("the updates are so large that their squares overflow float64");
    }
  }
  return Cloud(std::move(gram));
}

// What a rule makes of its points: a trimmed mean of some of them, or one new point.
struct Choice {
  Indexes points;
  std::size_t trim = 0;
  Weights point;
  std::vector<double> scores;
};

Choice choose(const Rule::Step& step, std::size_t f, const Cloud& cloud) {
  const std::size_t n = cloud.size();
  Choice choice{.points = Indexes(n)};
  std::iota(choice.points.begin(), choice.points.end(), 0);
  if (step.kind == Rule::Kind::median) {
    choice.trim = (n - 1) / 2;
  } else if (step.kind == Rule::Kind::trimmed_mean) {
    choice.trim = f;
  } else if (step.kind == Rule::Kind::krum) {
    choice.scores = krum_scores(cloud, f);
    choice.points = ranking(choice.scores);
    choice.points.resize(std::min(step.keep, n));
    std::ranges::sort(choice.points);
  } else if (step.kind == Rule::Kind::geometric_median) {
    choice.point = geometric_median(cloud);
    choice.scores = cloud.distances(choice.point);
  } else if (step.kind == Rule::Kind::centered_clip) {
    choice.point = cloud.point(n);
    for (std::size_t iteration = 0; iteration < step.iterations; ++iteration) {
      choice.scores = cloud.distances(choice.point);
      choice.point = centered_clip(std::move(choice.point), choice.scores, step.radius);
    }
  }
  return choice;
}

// The points that the last pass needs, or none if it takes the updates as they are.
Matrix points_of(const Choice& choice, const Rule& rule, std::size_t n) {
  if (!choice.point.empty()) return {choice.point};
  if (rule.steps().size() == 1) return {};
  const bool apart = choice.trim > 0 || rule.kind() == Rule::Kind::custom;
  Matrix points(apart ? n : 1, Weights(n + 1));
  for (const std::size_t i : choice.points) {
    points[apart ? i : 0][i] = apart ? 1 : 1 / static_cast<double>(choice.points.size());
  }
  return points;
}

void keep_weighed(Plan& plan, const Indexes& usable, const Matrix& points) {
  plan.blend.mix.resize(points.size());
  for (std::size_t i = 0; i <= usable.size(); ++i) {
    if (i < usable.size()) {
      if (std::ranges::all_of(points, [&](const Weights& point) { return point[i] == 0; }))
        continue;
      plan.kept.push_back(usable[i]);
    }
    for (std::size_t k = 0; k < points.size(); ++k) plan.blend.mix[k].push_back(points[k][i]);
  }
}

void call_custom(const Rule::Function& function, const kernels::Rows& rows, const Matrix& mix,
                 const TensorView& out, kernels::Workspace& workspace) {
  std::vector<TensorView> updates(mix.empty() ? rows.data.size() : mix.size(), out);
  const kernels::Buffer mixed = kernels::allocate_scratch(out.place, mix.size() * out.bytes());
  for (std::size_t k = 0; k < updates.size(); ++k) {
    if (mix.empty()) {
      updates[k].data = const_cast<std::byte*>(rows.data[k]);
    } else {
      std::byte* const point = mixed.get() + k * out.bytes();
      kernels::blend(rows, {.mix = {mix[k]}}, point, workspace);
      updates[k].data = point;
    }
  }
  function(updates, out);
  kernels::record(out.place)->wait();
}

}  // namespace

Needs needs(const Rule& rule) {
  Needs most = Needs::nothing;
  for (const Rule::Step& step : rule.steps()) {
    switch (step.kind) {
      case Rule::Kind::krum:
      case Rule::Kind::geometric_median:
      case Rule::Kind::nearest_mix:
        return Needs::gram;
      case Rule::Kind::centered_clip:
        if (step.iterations > 1) return Needs::gram;
        [[fallthrough]];
      case Rule::Kind::adaptive_clip:
      case Rule::Kind::zeno:
        most = Needs::lengths;
        break;
      default:
        break;
    }
  }
  return most;
}

bool shards(const Rule& rule) { return rule.kind() != Rule::Kind::custom; }

std::size_t measures_size(const Rule& rule, std::size_t updates) {
  if (needs(rule) == Needs::gram) return entry(updates, updates, updates) + 1;
  return needs(rule) == Needs::lengths ? 2 * updates : updates;
}

// Most shards are finite, so only one whose measures are not is searched.
Measures measure(const Rule& rule, const Shard& shard, kernels::Workspace& workspace) {
  const Needs wanted = needs(rule);
  Indexes some(shard.updates.data.size());
  std::iota(some.begin(), some.end(), 0);
  Measures measures(measures_size(rule, some.size()));
  if (wanted != Needs::nothing && measure_some(wanted, shard, some, measures, workspace)) {
    return measures;
  }
  const std::vector<bool> finite = kernels::finite_rows(shard.updates, workspace);
  std::ranges::fill(measures, 0);
  for (const std::size_t i : some) measures[i] = finite[i] ? 0 : 1;
  std::erase_if(some, [&](std::size_t i) { return !finite[i]; });
  if (wanted != Needs::nothing) measure_some(wanted, shard, some, measures, workspace);
  return measures;
}

void add(Measures& sum, std::span<const double> more) {
  if (sum.size() != more.size()) throw std::invalid_argument("the measures differ in size");
  const kernels::cpu::StandardFloats standard;
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += more[i];
}

Plan plan(const Rule& rule, std::size_t updates, std::span<const double> measures) {
  rule.check(updates);
  if (rule.kind() == Rule::Kind::zeno || measures.size() != measures_size(rule, updates)) {
    throw std::invalid_argument("these measures give no plan for " + rule.description());
  }
  const kernels::cpu::StandardFloats standard;
  const Needs wanted = needs(rule);
  Plan made;
  Indexes usable;
  for (std::size_t i = 0; i < updates; ++i) {
    (is_usable(wanted, updates, measures, i) ? usable : made.dropped).push_back(i);
  }
  if (usable.empty()) return made;
  const auto left = [&](const Rule::Step& step) {
    return step.f - std::min(step.f, made.dropped.size());
  };

  Cloud cloud = cloud_of(wanted, updates, measures, usable);
  std::vector<Matrix> before;
  for (const Rule::Step& step : std::span(rule.steps()).first(rule.steps().size() - 1)) {
    const auto move = step.kind == Rule::Kind::nearest_mix ? nearest_mix : adaptive_clip;
    before.push_back(move(cloud, left(step)));
    cloud = cloud.of(before.back());
    before.back().push_back(cloud.point(cloud.size()));
  }
  const Choice choice = choose(rule.steps().back(), left(rule.steps().back()), cloud);

  Matrix points = points_of(choice, rule, usable.size());
  for (Weights& point : points) {
    for (std::size_t k = before.size(); k-- > 0;) point = weigh(point, before[k]);
  }
  made.blend.trim = choice.trim;
  if (points.empty()) {
    for (const std::size_t i : choice.points) made.kept.push_back(usable[i]);
  } else {
    keep_weighed(made, usable, points);
  }
  if (!choice.scores.empty()) {
    made.scores.assign(updates, std::numeric_limits<double>::quiet_NaN());
    for (std::size_t i = 0; i < usable.size(); ++i) made.scores[usable[i]] = choice.scores[i];
  }
  return made;
}

bool apply(const Rule& rule, const Plan& plan, const Shard& shard, std::byte* out,
           kernels::Workspace& workspace, const Shape* shape) {
  kernels::Rows rows = select(shard.updates, plan.kept);
  if (!plan.blend.mix.empty() && shard.center != nullptr) rows.data.push_back(shard.center);
  if (rule.kind() != Rule::Kind::custom) return kernels::blend(rows, plan.blend, out, workspace);
  const Shape flat{static_cast<std::int64_t>(rows.count)};
  call_custom(rule.steps().back().function, rows, plan.blend.mix,
              {out, rows.dtype, shape != nullptr ? *shape : flat, rows.place}, workspace);
  return true;
}

}  // namespace libatoll::robust
