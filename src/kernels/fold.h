#pragma once

// One element of a reduction.

#include <limits>
#include <stdexcept>

#include "kernels/numbers.h"

namespace libatoll::kernels {

template <class T>
inline constexpr bool kIsShortFloat = std::is_same_v<T, Half> || std::is_same_v<T, BFloat>;

template <class T>
using Accumulator = std::conditional_t<kIsShortFloat<T>, float, T>;

template <class T>
constexpr Accumulator<T> to_accumulator(T x) {
  if constexpr (kIsShortFloat<T>) {
    return widen(x);
  } else {
    return x;
  }
}

template <class A>
constexpr bool is_nan(A x) {
  return x != x;  // NOLINT(misc-redundant-expression): std::isnan is not constexpr.
}

/// Processors disagree on the sign and payload of the NaNs they make, so all become one NaN.
template <class T>
constexpr T from_accumulator(Accumulator<T> x) {
  if constexpr (kIsShortFloat<T>) {
    return narrow<T>(x);
  } else if constexpr (std::is_floating_point_v<T>) {
    return is_nan(x) ? std::numeric_limits<T>::quiet_NaN() : x;
  } else {
    return x;
  }
}

template <Op kOp, class A>
constexpr A fold(A a, A b) {
  if constexpr (kOp == Op::min) {
    return b < a || is_nan(b) ? b : a;
  } else if constexpr (kOp == Op::max) {
    return a < b || is_nan(b) ? b : a;
  } else {
    using Wrapping = std::conditional_t<std::is_integral_v<A>, std::uint64_t, A>;
    const auto x = static_cast<Wrapping>(+a);
    const auto y = static_cast<Wrapping>(+b);
    return static_cast<A>(kOp == Op::prod ? x * y : x + y);
  }
}

/// The element that `result`, the fold of input(0) to input(count - 1), stands for.
template <class T, Op kOp, class Input>
constexpr T finish_fold(Accumulator<T> result, std::size_t count, Input input) {
  using A = Accumulator<T>;
  if constexpr (kOp == Op::mean) {
    constexpr A kLargest = std::numeric_limits<A>::max();
    result /= static_cast<A>(count);
    if (!(result <= kLargest && result >= -kLargest)) {
      // The sum may have overflowed where the mean does not, so take it again, scaled down.
      double sum = 0;
      for (std::size_t k = 0; k < count; ++k) sum += to_accumulator<T>(input(k)) * 0x1p-64;
      sum /= static_cast<double>(count);
      if (sum < 0x1p1000 && sum > -0x1p1000) sum = clamp_to(sum, kLargest * 0x1p-64);
      result = static_cast<A>(sum * 0x1p64);
    }
  }
  return from_accumulator<T>(result);
}

/// op(input(0), ..., input(count - 1)).
template <class T, Op kOp, class Input>
constexpr T fold_all(std::size_t count, Input input) {
  Accumulator<T> result = to_accumulator<T>(input(0));
  for (std::size_t k = 1; k < count; ++k) result = fold<kOp>(result, to_accumulator<T>(input(k)));
  return finish_fold<T, kOp>(result, count, input);
}

inline void check_reduction(DType dtype, Op op, std::size_t inputs) {
  if (inputs == 0) throw std::invalid_argument("a reduction needs at least one input");
  if (op == Op::mean && !is_floating(dtype)) {
    throw std::invalid_argument("the mean needs a floating-point dtype; cast the tensor first");
  }
}

template <Op kOp>
using OpConstant = std::integral_constant<Op, kOp>;

/// Calls `visit` with a value of the element type and the operation as an OpConstant. Booleans are
/// bytes of 0 or 1 under min and max.
template <class Visit>
void with_reduction(DType dtype, Op op, Visit visit) {
  if (dtype == DType::boolean && op == Op::sum) op = Op::max;
  if (dtype == DType::boolean && op == Op::prod) op = Op::min;
  const auto with_op = [&]<class T>(T type) {
    if (op == Op::sum) return visit(type, OpConstant<Op::sum>{});
    if (op == Op::min) return visit(type, OpConstant<Op::min>{});
    if (op == Op::max) return visit(type, OpConstant<Op::max>{});
    if (op == Op::prod) return visit(type, OpConstant<Op::prod>{});
    if constexpr (!std::is_integral_v<T>) visit(type, OpConstant<Op::mean>{});
  };
  if (is_floating(dtype)) return with_float_type(dtype, with_op);
  if (dtype == DType::int8) return with_op(std::int8_t{});
  if (dtype == DType::int16) return with_op(std::int16_t{});
  if (dtype == DType::int32) return with_op(std::int32_t{});
  if (dtype == DType::int64) return with_op(std::int64_t{});
  with_op(std::uint8_t{});
}

}  // namespace libatoll::kernels
