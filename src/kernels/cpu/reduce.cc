#include "kernels/reduce.h"

#include <algorithm>

#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/targets.h"
#include "kernels/fold.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/reduce.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace libatoll::kernels::cpu::HWY_NAMESPACE {
namespace {

using Inputs = std::span<const std::byte* const>;

template <class T, Op kOp>
struct Reduction {
  using A = Accumulator<T>;
  using D = hn::ScalableTag<A>;
  using V = hn::Vec<D>;
  static constexpr bool kFloating = std::is_floating_point_v<A>;
  static constexpr std::size_t kWidth = hn::MaxLanes(D());

  static HWY_INLINE V get(const std::byte* array, std::size_t i) {
    if constexpr (kIsShortFloat<T>) {
      return load_floats<T>(array, i);
    } else {
      return load(D(), array, i);
    }
  }

  static HWY_INLINE void put(V x, std::byte* array, std::size_t i) {
    if constexpr (kIsShortFloat<T>) {
      store_floats<T>(x, array, i);
    } else {
      store(x, D(), array, i);
    }
  }

  static HWY_INLINE V join(V a, V b) {
    if constexpr (kOp == Op::sum || kOp == Op::mean) {
      return hn::Add(a, b);
    } else if constexpr (kOp == Op::prod) {
      return hn::Mul(a, b);
    } else if constexpr (kFloating) {
      const auto better = kOp == Op::min ? hn::Lt(b, a) : hn::Lt(a, b);
      return hn::IfThenElse(hn::Or(better, hn::IsNaN(b)), b, a);
    } else {
      return kOp == Op::min ? hn::Min(a, b) : hn::Max(a, b);
    }
  }

  static HWY_NOINLINE void one_by_one(Inputs inputs, std::byte* out, std::size_t i,
                                      std::size_t end) {
    for (; i < end; ++i) {
      const auto input = [&](std::size_t k) { return read<T>(inputs[k], i); };
      write(fold_all<T, kOp>(inputs.size(), input), out, i);
    }
  }

  // Returns where it stopped: at the tail, or at results that may not be finite.
  template <std::size_t kExtent>
  static HWY_INLINE std::size_t by_vectors(std::span<const std::byte* const, kExtent> inputs,
                                           std::byte* out, std::size_t i, std::size_t end) {
    for (; i + 2 * kWidth <= end; i += 2 * kWidth) {
      V low = get(inputs[0], i);
      V high = get(inputs[0], i + kWidth);
      for (std::size_t k = 1; k < inputs.size(); ++k) {
        low = join(low, get(inputs[k], i));
        high = join(high, get(inputs[k], i + kWidth));
      }
      if constexpr (kOp == Op::mean) {
        const V both = hn::Add(low, high);
        if (HWY_UNLIKELY(!hn::AllFalse(D(), hn::IsNaN(hn::Sub(both, both))))) break;
        const V count = hn::Set(D(), static_cast<A>(inputs.size()));
        low = kExtent == 2 ? hn::Mul(low, hn::Set(D(), 0.5)) : hn::Div(low, count);
        high = kExtent == 2 ? hn::Mul(high, hn::Set(D(), 0.5)) : hn::Div(high, count);
      } else if constexpr (kFloating) {
        if (HWY_UNLIKELY(!hn::AllFalse(D(), hn::IsNaN(hn::Add(low, high))))) break;
      }
      put(low, out, i);
      put(high, out, i + kWidth);
    }
    return i;
  }

  static HWY_NOINLINE void run(Inputs inputs, std::byte* out, std::size_t i, std::size_t end) {
    // Highway 1.0 cannot multiply integers of every width.
    if constexpr (kOp == Op::prod && !kFloating) {
      one_by_one(inputs, out, i, end);
    } else {
      while (i < end) {
        if (inputs.size() == 2) {
          // A copy that `out` cannot alias stays in registers.
          const std::byte* const pair[] = {inputs[0], inputs[1]};
          i = by_vectors(std::span(pair), out, i, end);
        } else {
          i = by_vectors(inputs, out, i, end);
        }
        const std::size_t stop = std::min(end, i + 2 * kWidth);
        if (i < stop) one_by_one(inputs, out, i, stop);
        i = stop;
      }
    }
  }
};

void reduce_range(DType dtype, Op op, Inputs inputs, std::byte* out, std::size_t first,
                  std::size_t end) {
  const StandardFloats standard;
  with_reduction(dtype, op, [&]<class T, Op kOp>(T, OpConstant<kOp>) {
    Reduction<T, kOp>::run(inputs, out, first, end);
  });
}

void copy_lines(std::byte* to, const std::byte* from, std::size_t bytes) {
  stream(kWords, to, from, bytes);
  hwy::FlushStream();
}

}  // namespace
}  // namespace libatoll::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace libatoll::kernels {
namespace cpu {
namespace {

HWY_EXPORT(reduce_range);
HWY_EXPORT(copy_lines);

// Less than this takes about as long as waking a worker.
constexpr std::size_t kTaskBytes = 256 << 10;

}  // namespace
}  // namespace cpu

void reduce(DType dtype, Op op, std::span<const std::byte* const> inputs, std::byte* out,
            std::size_t count, ThreadPool& pool) {
  using namespace cpu;
  check_reduction(dtype, op, inputs.size());
  if (count * size_of(dtype) < 2 * kTaskBytes) {
    return HWY_DYNAMIC_DISPATCH(reduce_range)(dtype, op, inputs, out, 0, count);
  }
  const std::size_t share = kTaskBytes / size_of(dtype);
  pool.run((count + share - 1) / share, [&](std::size_t task) {
    const std::size_t end = std::min(count, (task + 1) * share);
    HWY_DYNAMIC_DISPATCH(reduce_range)(dtype, op, inputs, out, task * share, end);
  });
}

void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes) {
  using namespace cpu;
  constexpr std::size_t kLine = 64;
  const std::size_t head = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % kLine);
  const std::size_t tail = head + (bytes - head) / kLine * kLine;
  std::copy(from, from + head, to);
  HWY_DYNAMIC_DISPATCH(copy_lines)(to + head, from + head, tail - head);
  std::copy(from + tail, from + bytes, to + tail);
}

}  // namespace libatoll::kernels
#endif
