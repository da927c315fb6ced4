#pragma once

#include <string>
#include <vector>

namespace libatoll::cli {

/// The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them. It does not start CUDA.
std::vector<std::string> visible_gpus();

}  // namespace libatoll::cli
