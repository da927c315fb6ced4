#pragma once

// Zeno in pieces, so that owners can divide the scoring. A `length` is a Euclidean norm; its square
// comes from kernels::squares(), and adds up over shards.
//
// With `drop`: score() every update on one batch, and average best().
// Without: an owner scores its own update as the Reference, if that is_usable(), and then judge()s
// others. settle() decides how the sum of those that passed is used.

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <vector>

namespace libatoll::robust::zeno {

inline constexpr double kPublishedRho = 0.0005;
/// The share of a DiLoCo update at which it is scored. The full step overshoots.
inline constexpr double kDefaultRate = 0.2;

/// From the losses before and after the step.
double score(double before, double after, double length, double rho);

/// All but the `drop` worst, in rising order. Never one whose score is not finite, so maybe none.
std::vector<std::size_t> best(std::span<const double> scores, std::size_t drop);

/// A trusted update, as scored on the batch in hand.
struct Reference {
  double length;
  double score;
};

bool is_usable(const Reference& reference);
/// What an update is multiplied by before it is scored or added.
double clip_factor(double length, const Reference& reference);
/// What it must score over. Never below zero, and lower for a short update.
double bar(double length, const Reference& reference);
/// How much of a full update it is, from 0 to 1.
double fullness(double length, const Reference& reference);

/// The score of some update times this factor.
using ScoreScaled = std::function<double(double factor)>;

struct Verdict {
  double factor;
  double score;
  double fullness;
  bool passed;
};

/// Scores once, or gives NaN if the length is not finite.
Verdict judge(double length, const Reference& reference, const ScoreScaled& score_scaled);

/// Whether a result does about as well as what the trusted updates make alone.
bool holds_up(double score, double trusted_score);

/// The factor for the sum of the clipped updates that passed, or none if the trusted updates must
/// be used alone. It tries their mean, and then, if short updates have diluted that, a division by
/// their total fullness. `score_scaled` is for the sum, and is called at most twice.
std::optional<double> settle(std::span<const Verdict> verdicts, double trusted_score,
                             const ScoreScaled& score_scaled);

}  // namespace libatoll::robust::zeno
