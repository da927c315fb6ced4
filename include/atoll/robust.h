#pragma once

// Rules that make one update of many, of which some may be faulty.
//
//   atoll::robust::TrimmedMean{2}(updates, std::span{result});
//
// Every rule first drops the updates that hold NaN or infinity, and counts them against its f.
// Distances are taken in float64, and a tie goes to the earlier update.

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "atoll/tensor.h"

namespace libatoll::robust {

/// What a call takes beside the updates. Tensors must be like the updates, and finite. Giving one
/// that the rule has no use for is an error.
struct Context {
  /// Zeno needs these two: the parameters, and the loss at a point like them. That point is the
  /// call's `out`, whose values are on its stream.
  std::optional<TensorView> at;
  std::function<double(const TensorView& point)> loss;
  /// Zeno scores the step from `at` to `at - lr * update`. By default 0.2.
  std::optional<double> lr;
  /// An update that you trust. Zeno needs it unless it has `drop`.
  std::optional<TensorView> reference;
  /// What CenteredClip and AdaptiveClip measure from, such as the last result. By default zero.
  std::optional<TensorView> center;
  /// By default, one for each core that the process may use.
  std::size_t threads = 0;
};

struct Explanation {
  /// The updates that had a part in the result, in rising order.
  std::vector<std::size_t> kept;
  /// One for each update, and NaN for one that was dropped. Unless its rule says otherwise, a score
  /// is the update's distance from the result.
  std::vector<double> scores;
};

/// A rule is a value: the classes below only make one. Any threads may call it at once.
/// Constructors and calls throw std::invalid_argument for parameters that cannot hold.
class Rule {
 public:
  using Function = std::function<void(std::span<const TensorView> updates, const TensorView& out)>;

  enum class Kind {
    mean,
    median,
    trimmed_mean,
    krum,
    geometric_median,
    centered_clip,
    custom,
    nearest_mix,
    adaptive_clip,
    zeno
  };

  /// A pre-step, or the rule proper, with the parameters that its kind has.
  struct Step {
    Kind kind;
    std::size_t f = 0;
    std::size_t keep = 1;
    double radius = 0;
    std::size_t iterations = 1;
    std::optional<std::size_t> drop;
    double rho = 0;
    std::string name;
    Function function;
  };

  /// The updates and `out` are floating, have one dtype, shape and place, and `out` overlaps no
  /// other tensor. On a GPU the work is ordered on its stream. It holds the result when the call
  /// returns. Throws std::invalid_argument if no update is finite, and passes on what a callback
  /// throws; `out` is then undefined.
  void operator()(std::span<const TensorView> updates, const TensorView& out,
                  const Context& context = {}) const;
  Explanation explain(std::span<const TensorView> updates, const TensorView& out,
                      const Context& context = {}) const;

  /// Such as "NearestMix(f=2, then=Median())". Rules with equal parameters have equal texts.
  std::string description() const;
  /// Throws std::invalid_argument, with the least number that would do, if these are too few.
  void check(std::size_t updates) const;
  /// How many of so many updates may be faulty.
  std::size_t tolerates(std::size_t updates) const;
  /// The same rule with `f`, `keep` and `drop` lowered as far as check() needs.
  Rule shrunk_to(std::size_t updates) const;

  /// The pre-steps in their order, and then the rule proper.
  const std::vector<Step>& steps() const { return steps_; }
  Kind kind() const { return steps_.back().kind; }

 protected:
  explicit Rule(Step only);
  Rule(Step first, const Rule& then);

 private:
  std::vector<Step> steps_;
};

/// Withstands nothing but NaN and infinity.
struct Mean : Rule {
  Mean();
};

/// Each coordinate's median. That of an even count is the midpoint.
struct Median : Rule {
  Median();
};

/// Each coordinate's mean without its f least and f greatest values. Needs over 2f updates.
struct TrimmedMean : Rule {
  explicit TrimmedMean(int f);
};

/// The mean of the `keep` updates of lowest score, which is the sum of the squared distances to the
/// n - f - 2 nearest others (Blanchard et al., arXiv 1703.02757). Unless f is 0, it needs over
/// 2f + 2 updates. It keeps at most n - f.
struct Krum : Rule {
  explicit Krum(int f, int keep = 1);
};

/// The point whose distances to the updates have the least sum.
struct GeometricMedian : Rule {
  GeometricMedian();
};

/// Moves the center by the mean of the updates' offsets from it, each cut to `radius`, so many
/// times (Karimireddy et al., arXiv 2012.10333). A score is the last offset's length before the
/// cut.
struct CenteredClip : Rule {
  explicit CenteredClip(double radius, int iterations = 1);
};

/// Your function, which gets the finite updates and writes `out`. You vouch that it withstands f
/// faulty ones. `name` stands for it in the description.
struct Custom : Rule {
  explicit Custom(Function function, int f = 0, std::string name = "function");
};

/// Replaces each update by the mean of the n - f nearest, itself included, and hands those to
/// another rule (Allouah et al., arXiv 2302.01772). Needs over 2f updates.
struct NearestMix : Rule {
  NearestMix(int f, const Rule& then);
};

/// Cuts the 2f(n - f)/n longest updates to the length of the next, and hands all to another rule
/// (Allouah et al., arXiv 2405.14432). Needs over 2f updates.
struct AdaptiveClip : Rule {
  AdaptiveClip(int f, const Rule& then);
};

struct ZenoOptions {
  /// How many updates to leave out: at least as many as are faulty, and not all.
  std::optional<int> drop;
  /// By default 0.0005 with `drop`, and 0 without.
  std::optional<double> rho;
};

/// Scores each update u as loss(at) - loss(at - lr * u) - rho * |u|^2, and so withstands a faulty
/// majority (Xie et al., arXiv 1805.10032). With `drop`, the result is the mean of all but so many
/// of the worst. A score that is not finite never passes.
///
/// Without `drop`, each update is cut to 1.5 times the reference's length, and passes if it scores
/// over zero and over a quarter of the reference's score; a shorter one needs less in proportion.
/// The result is the first of these that scores within a tenth of the reference or better: the mean
/// of those that pass; that mean, lengthened by as much as short updates have shortened it; the
/// reference itself, in which case none is kept.
struct Zeno : Rule {
  explicit Zeno(const ZenoOptions& options = {});
};

}  // namespace libatoll::robust
