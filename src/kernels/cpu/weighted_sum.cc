#include "kernels/weighted_sum.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/targets.h"
#include "kernels/fold.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/weighted_sum.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace libatoll::kernels::cpu::HWY_NAMESPACE {
namespace {

template <class T>
struct WeightedSum {
  using A = Accumulator<T>;
  using D = hn::ScalableTag<A>;
  using V = hn::Vec<D>;
  static constexpr std::size_t kWidth = hn::MaxLanes(D());

  static HWY_INLINE V weighed(const Addend& term, std::size_t i) {
    const V weight = hn::Set(D(), static_cast<A>(term.weight));
    if constexpr (kIsShortFloat<T>) {
      return hn::Mul(weight, load_floats<T>(term.values, i));
    } else {
      return hn::Mul(weight, load(D(), term.values, i));
    }
  }

  static HWY_INLINE void put(V x, std::byte* out, std::size_t i, bool past_cache) {
    if constexpr (kIsShortFloat<T>) {
      store_floats<T>(hn::IfThenElse(hn::IsNaN(x), hn::Set(D(), from_bits(kQuietNaN)), x), out, i);
    } else if (past_cache) {
      hn::Stream(x, D(), reinterpret_cast<T*>(out) + i);
    } else {
      store(x, D(), out, i);
    }
  }

  static HWY_NOINLINE void one_by_one(std::span<const Addend> terms, std::byte* out, std::size_t i,
                                      std::size_t end) {
    for (; i < end; ++i) {
      A sum = -A{0};
      for (const Addend& term : terms) {
        sum += static_cast<A>(term.weight) * to_accumulator(read<T>(term.values, i));
      }
      write(from_accumulator<T>(sum), out, i);
    }
  }

  static HWY_INLINE std::size_t by_vectors(const auto& terms, std::byte* out, std::size_t i,
                                           std::size_t end, bool past_cache) {
    for (; i + 2 * kWidth <= end; i += 2 * kWidth) {
      V low = weighed(terms[0], i);
      V high = weighed(terms[0], i + kWidth);
      for (std::size_t k = 1; k < terms.size(); ++k) {
        low = hn::Add(low, weighed(terms[k], i));
        high = hn::Add(high, weighed(terms[k], i + kWidth));
      }
      put(low, out, i, past_cache);
      put(high, out, i + kWidth, past_cache);
    }
    return i;
  }

  static HWY_NOINLINE void run(std::span<const Addend> terms, std::byte* out, std::size_t count,
                               bool cold) {
    const std::size_t to_line = -reinterpret_cast<std::uintptr_t>(out) % kCacheLine;
    const bool past_cache = cold && to_line % sizeof(T) == 0;
    std::size_t i = past_cache ? std::min(count, to_line / sizeof(T)) : 0;
    one_by_one(terms, out, 0, i);
    // A copy that `out` cannot alias stays in registers.
    i = terms.size() == 2 ? by_vectors(std::array{terms[0], terms[1]}, out, i, count, past_cache)
                          : by_vectors(terms, out, i, count, past_cache);
    one_by_one(terms, out, i, count);
    if (past_cache) hwy::FlushStream();
  }
};

void sum_terms(DType dtype, std::span<const Addend> terms, std::byte* out, std::size_t count,
               bool cold) {
  with_float_type(dtype, [&]<class T>(T) { WeightedSum<T>::run(terms, out, count, cold); });
}

}  // namespace
}  // namespace libatoll::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace libatoll::kernels {
namespace cpu {
namespace {

HWY_EXPORT(sum_terms);

}  // namespace
}  // namespace cpu

void weighted_sum(DType dtype, std::span<const Addend> terms, std::byte* out, std::size_t count,
                  bool cold) {
  using namespace cpu;
  const StandardFloats standard;
  HWY_DYNAMIC_DISPATCH(sum_terms)(dtype, terms, out, count, cold);
}

}  // namespace libatoll::kernels
#endif
