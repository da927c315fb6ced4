#pragma once

#include <cuda_runtime_api.h>

#include "atoll/tensor.h"

namespace libatoll::kernels::cuda {

/// Throws an Error that says what could not be done, unless `status` is a success.
void check(cudaError_t status, const char* action);

inline cudaStream_t stream_of(const Place& place) {
  return static_cast<cudaStream_t>(place.stream);
}

/// Makes a GPU current on this thread for a scope.
class OnGpu {
 public:
  explicit OnGpu(int gpu);
  ~OnGpu();
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;

 private:
  bool switched_ = false;
  void* context_ = nullptr;
};

}  // namespace libatoll::kernels::cuda
