#pragma once

// The outer step of DiLoCo (Douillard et al., arXiv 2311.08105), and when it stays finite.

#include "kernels/numbers.h"
#include "kernels/replica.h"

namespace libatoll::kernels {

constexpr void take_step(const OuterStep& step, float update, float& shared, float& momentum) {
  if (step.plain) {
    shared -= step.gain * update;
  } else {
    momentum = step.momentum * momentum + update;
    shared -= step.lr * (update + step.momentum * momentum);
  }
}

/// Whether the step leaves the momentum finite and the shared value under `limit`.
constexpr bool step_is_safe(const OuterStep& step, float update, float shared, float momentum,
                            Magnitude limit) {
  take_step(step, update, shared, momentum);
  const float mu = step.momentum;
  const float rest = step.look_ahead ? step.lr * mu * mu / (1 - mu) * momentum : 0;
  return larger(magnitude(shared), magnitude(shared - rest)) < limit &&
         magnitude(momentum) < kInfinite;
}

/// Whether the step is safe for all values within these peaks. It takes the step with every sign
/// at its worst; rounding is monotonic, so that needs no margin.
constexpr bool step_is_surely_safe(const OuterStep& step, Magnitude update, Magnitude shared,
                                   Magnitude momentum, Magnitude limit) {
  const OuterStep worst{step.plain, from_bits(magnitude(step.lr)),
                        from_bits(magnitude(step.momentum)), step.look_ahead,
                        from_bits(magnitude(step.gain))};
  return step_is_safe(worst, from_bits(update), -from_bits(shared), from_bits(momentum), limit);
}

}  // namespace libatoll::kernels
