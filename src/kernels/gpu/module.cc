#include "kernels/gpu/module.h"

#include "base/module.h"

namespace libatoll::kernels::gpu {

const Module& load_module() {
  static const Module& loaded = libatoll::load_module<Module>(
      "libatoll_cuda.so", "atoll_gpu_module",
      "GPU tensors need Atoll's CUDA module. Build Atoll where nvcc is on the PATH, or move the "
      "tensors to the CPU");
  return loaded;
}

}  // namespace libatoll::kernels::gpu
