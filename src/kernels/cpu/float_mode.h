#pragma once

#include <cstdint>

namespace libatoll::kernels::cpu {

/// Gives this thread IEEE rounding and subnormals for a scope. A host program may have turned them
/// off (torch.set_flush_denormal, any library linked with -ffast-math), and peers would then
/// differ.
class StandardFloats {
 public:
  StandardFloats() : saved_(get()) {
    if ((saved_ & kModes) != 0) set(saved_ & ~kModes);
  }
  ~StandardFloats() {
    if ((saved_ & kModes) != 0) set(saved_);
  }
  StandardFloats(const StandardFloats&) = delete;
  StandardFloats& operator=(const StandardFloats&) = delete;

 private:
#if defined(__x86_64__)
  using Word = std::uint32_t;
  static constexpr Word kModes = 0xe040;  // MXCSR: FTZ, RC and DAZ.
  static Word get() { return __builtin_ia32_stmxcsr(); }
  static void set(Word word) { asm volatile("ldmxcsr %0" : : "m"(word) : "memory"); }
#elif defined(__aarch64__)
  using Word = std::uint64_t;
  static constexpr Word kModes = 0x1c80000;  // FPCR: FZ, RMode and FZ16.
  static Word get() {
    Word word = 0;
    asm volatile("mrs %0, fpcr" : "=r"(word));
    return word;
  }
  static void set(Word word) { asm volatile("msr fpcr, %0" : : "r"(word) : "memory"); }
#else
#error "Atoll needs this processor's floating-point control register"
#endif

  Word saved_;
};

}  // namespace libatoll::kernels::cpu
