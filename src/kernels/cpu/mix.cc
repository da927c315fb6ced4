#include "kernels/mix.h"

#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/mix.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace libatoll::kernels::cpu::HWY_NAMESPACE {
namespace {

Magnitude add_up(const float* base, std::span<const Difference> differences, float* out,
                 std::size_t count) {
  Ints peaks = hn::Zero(kInts);
  for (std::size_t i = 0; i < count; i += kLanes) {
    Floats sum = hn::Zero(kFloats);
    for (const auto& [plus, minus, weight] : differences) {
      Floats x = hn::LoadU(kFloats, plus + i);
      if (minus != nullptr) x = hn::Sub(x, hn::LoadU(kFloats, minus + i));
      sum = hn::Add(sum, hn::Mul(hn::Set(kFloats, weight), x));
    }
    if (base != nullptr) sum = hn::Add(hn::LoadU(kFloats, base + i), sum);
    hn::StoreU(sum, kFloats, out + i);
    peaks = raise_peaks(peaks, sum);
  }
  return peak_of(peaks);
}

}  // namespace
}  // namespace libatoll::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace libatoll::kernels {
namespace cpu {
namespace {

HWY_EXPORT(add_up);

}  // namespace
}  // namespace cpu

using namespace cpu;

Magnitude add_differences(const float* base, std::span<const Difference> differences, float* out,
                          std::size_t count) {
  const StandardFloats standard;
  return HWY_DYNAMIC_DISPATCH(add_up)(base, differences, out, count);
}

}  // namespace libatoll::kernels
#endif
