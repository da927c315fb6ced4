#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "atoll/robust.h"
#include "robust/zeno.h"

namespace libatoll::robust {
namespace {

using Kind = Rule::Kind;

std::size_t at_least(int least, const char* name, int value) {
  if (value < least) {
    throw std::invalid_argument(fmt::format("{} must be at least {}, not {}", name, least, value));
  }
  return static_cast<std::size_t>(value);
}

// A pre-step's text is left open, for the rule that follows.
std::string describe(const Rule::Step& step) {
  switch (step.kind) {
    case Kind::mean:
      return "Mean()";
    case Kind::median:
      return "Median()";
    case Kind::trimmed_mean:
      return fmt::format("TrimmedMean(f={})", step.f);
    case Kind::krum:
      return fmt::format("Krum(f={}, keep={})", step.f, step.keep);
    case Kind::geometric_median:
      return "GeometricMedian()";
    case Kind::centered_clip:
      return fmt::format("CenteredClip(radius={}, iterations={})", step.radius, step.iterations);
    case Kind::custom:
      return fmt::format("Custom({}, f={})", step.name, step.f);
    case Kind::nearest_mix:
      return fmt::format("NearestMix(f={}, then=", step.f);
    case Kind::adaptive_clip:
      return fmt::format("AdaptiveClip(f={}, then=", step.f);
    case Kind::zeno:
      break;
  }
  return fmt::format("Zeno(drop={}, rho={})", step.drop ? std::to_string(*step.drop) : "None",
                     step.rho);
}

std::size_t fewest_updates(const Rule::Step& step) {
  if (step.kind == Kind::zeno) return step.drop.value_or(0) + 1;
  if (step.kind == Kind::custom) return step.f + 1;
  if (step.kind != Kind::krum) return 2 * step.f + 1;
  return std::max(step.f == 0 ? 1 : 2 * step.f + 3, step.f + step.keep);
}

Rule::Step shrink(Rule::Step step, std::size_t updates) {
  const std::size_t keep = std::exchange(step.keep, 1);
  if (step.drop) step.drop = std::min(*step.drop, updates - 1);
  step.f = std::min(step.f, updates);
  while (fewest_updates(step) > updates) --step.f;
  step.keep = std::min(keep, updates - step.f);
  return step;
}

std::size_t tolerance(const Rule::Step& step, std::size_t updates) {
  switch (step.kind) {
    case Kind::median:
    case Kind::geometric_median:
    case Kind::centered_clip:
      return (updates - 1) / 2;
    case Kind::zeno:
      return step.drop.value_or(updates - 1);
    default:
      return step.f;
  }
}

Rule::Step clip_step(double radius, int iterations) {
  if (!(radius > 0 && std::isfinite(radius))) {
    throw std::invalid_argument(fmt::format("radius must be positive and finite, not {}", radius));
  }
  return {.kind = Kind::centered_clip,
          .radius = radius,
          .iterations = at_least(1, "iterations", iterations)};
}

Rule::Step zeno_step(const ZenoOptions& options) {
  // Adding zero makes -0 read as 0.
  Rule::Step step{.kind = Kind::zeno,
                  .rho = options.rho.value_or(options.drop ? zeno::kPublishedRho : 0) + 0.0};
  if (!(step.rho >= 0 && std::isfinite(step.rho))) {
    throw std::invalid_argument(fmt::format("rho must be finite and at least 0, not {}", step.rho));
  }
  if (options.drop) step.drop = at_least(0, "drop", *options.drop);
  return step;
}

}  // namespace

Rule::Rule(Step only) : steps_{std::move(only)} {}

Rule::Rule(Step first, const Rule& then) : steps_(then.steps_) {
  if (kind() == Kind::zeno) {
    throw std::invalid_argument(
        "Zeno cannot follow a pre-step, which needs an honest majority; use it alone");
  }
  steps_.insert(steps_.begin(), std::move(first));
}

std::string Rule::description() const {
  std::string text;
  for (const Step& step : steps_) text += describe(step);
  return text.append(steps_.size() - 1, ')');
}

void Rule::check(std::size_t updates) const {
  std::size_t fewest = 1;
  for (const Step& step : steps_) fewest = std::max(fewest, fewest_updates(step));
  if (updates < fewest) {
    throw std::invalid_argument(fmt::format("{} needs at least {} update{}, and has {}",
                                            description(), fewest, fewest == 1 ? "" : "s",
                                            updates));
  }
}

std::size_t Rule::tolerates(std::size_t updates) const {
  if (updates == 0) return 0;
  std::size_t most = updates;
  for (const Step& step : steps_) most = std::min(most, tolerance(shrink(step, updates), updates));
  return most;
}

Rule Rule::shrunk_to(std::size_t updates) const {
  Rule shrunk = *this;
  for (Step& step : shrunk.steps_) step = shrink(step, std::max<std::size_t>(updates, 1));
  return shrunk;
}

Mean::Mean() : Rule({.kind = Kind::mean}) {}

Median::Median() : Rule({.kind = Kind::median}) {}

TrimmedMean::TrimmedMean(int f) : Rule({.kind = Kind::trimmed_mean, .f = at_least(0, "f", f)}) {}

Krum::Krum(int f, int keep)
    : Rule({.kind = Kind::krum, .f = at_least(0, "f", f), .keep = at_least(1, "keep", keep)}) {}

GeometricMedian::GeometricMedian() : Rule({.kind = Kind::geometric_median}) {}

CenteredClip::CenteredClip(double radius, int iterations) : Rule(clip_step(radius, iterations)) {}

Custom::Custom(Function function, int f, std::string name)
    : Rule({.kind = Kind::custom,
            .f = at_least(0, "f", f),
            .name = std::move(name),
            .function = std::move(function)}) {
  if (!steps().back().function) throw std::invalid_argument("Custom needs a function");
}

NearestMix::NearestMix(int f, const Rule& then)
    : Rule({.kind = Kind::nearest_mix, .f = at_least(0, "f", f)}, then) {}

AdaptiveClip::AdaptiveClip(int f, const Rule& then)
    : Rule({.kind = Kind::adaptive_clip, .f = at_least(0, "f", f)}, then) {}

Zeno::Zeno(const ZenoOptions& options) : Rule(zeno_step(options)) {}

}  // namespace libatoll::robust
