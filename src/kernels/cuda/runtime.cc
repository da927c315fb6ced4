#include "kernels/cuda/runtime.h"

#include <dlfcn.h>

#include <string>

#include "atoll/error.h"

namespace libatoll::kernels::cuda {
namespace {

// Going back with cudaSetDevice would create a context, and take memory, on GPU 0 for every thread
// that had none. Only the driver can put "none" back.
struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  int (*get_context)(void**) = reinterpret_cast<int (*)(void**)>(dlsym(library, "cuCtxGetCurrent"));
  int (*set_context)(void*) = reinterpret_cast<int (*)(void*)>(dlsym(library, "cuCtxSetCurrent"));
};

// The runtime must have found the driver first.
const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  throw Error(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

OnGpu::OnGpu(int gpu) {
  int current = 0;
  check(cudaGetDevice(&current), "find a GPU");
  if (current == gpu) return;
  driver().get_context(&context_);
  check(cudaSetDevice(gpu), ("select GPU " + std::to_string(gpu)).c_str());
  switched_ = true;
}

OnGpu::~OnGpu() {
  if (switched_) driver().set_context(context_);
}

}  // namespace libatoll::kernels::cuda
