#pragma once

// One column of the blend() of columns.h.

#include <cmath>

#include "kernels/fold.h"

namespace libatoll::kernels {

struct Term {
  std::size_t row;
  double weight;
};

/// One step of a sorting network: the lesser of two values goes to `low`.
struct Comparator {
  std::uint32_t low;
  std::uint32_t high;
};

/// A blend as a kernel sees it. The device can reach every pointer.
struct Recipe {
  DType dtype;
  std::size_t count;
  const std::byte* const* rows;
  std::size_t values;
  /// Value k sums terms starts[k] to starts[k + 1]. If `starts` is null, it is that of row k.
  const std::size_t* starts;
  const Term* terms;
  const Comparator* network;
  std::size_t comparators;
  std::size_t trim;
  double deviations;

  constexpr std::size_t kept() const { return values - 2 * trim; }
  /// A power of two that keeps the sum of the kept values from overflowing.
  constexpr double scale() const {
    double scale = 1;
    for (std::size_t reach = 1; reach < kept(); reach *= 2) scale /= 2;
    return scale;
  }
};

template <class A>
constexpr bool is_finite(A x) {
  return x >= -std::numeric_limits<A>::max() && x <= std::numeric_limits<A>::max();
}

/// input(row) is the column's value in a row, and work(k) a reference to an Accumulator<T> for each
/// of the recipe's values. Clears `finite` at a value or result that is not.
template <class T, class Input, class Work>
constexpr T blend_column(const Recipe& recipe, Input input, Work work, bool& finite) {
  using A = Accumulator<T>;
  for (std::size_t k = 0; k < recipe.values; ++k) {
    if (recipe.starts == nullptr) {
      work(k) = to_accumulator<T>(input(k));
    } else {
      double sum = 0;
      for (std::size_t t = recipe.starts[k]; t < recipe.starts[k + 1]; ++t) {
        sum += recipe.terms[t].weight * to_accumulator<T>(input(recipe.terms[t].row));
      }
      work(k) = static_cast<A>(sum);
    }
    finite = finite && is_finite(work(k));
  }
  for (std::size_t step = 0; step < recipe.comparators; ++step) {
    const Comparator pair = recipe.network[step];
    const A a = work(pair.low);
    const A b = work(pair.high);
    work(pair.low) = b < a ? b : a;
    work(pair.high) = b < a ? a : b;
  }

  const std::size_t end = recipe.values - recipe.trim;
  const auto kept = static_cast<double>(recipe.kept());
  const double scale = recipe.scale();
  double result = 0;
  for (std::size_t k = recipe.trim; k < end; ++k) result += scale * work(k);
  result /= kept * scale;
  if (recipe.deviations != 0) {
    double squares = 0;
    for (std::size_t k = recipe.trim; k < end; ++k) {
      squares += (work(k) - result) * (work(k) - result);
    }
    result += recipe.deviations * std::sqrt(squares / (kept - 1));
  }
  finite = finite && is_finite(static_cast<A>(result));
  return from_accumulator<T>(static_cast<A>(result));
}

}  // namespace libatoll::kernels
