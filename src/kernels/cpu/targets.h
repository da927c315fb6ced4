#pragma once

// Include this before any Highway header. The kernels wait on memory, so targets between these
// would add compile time and no speed. SVE machines also have NEON.
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_BASELINE_NEON | HWY_EMU128 | HWY_SCALAR))
