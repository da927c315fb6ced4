#include "cli/gpus.h"

#include <dlfcn.h>

#include <cstdlib>
#include <sstream>

namespace libatoll::cli {
namespace {

// The driver's management library. Each of its calls gives 0 on success.
unsigned count_with_nvml() {
  void* const nvml = ::dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (nvml == nullptr) return 0;
  auto* const start = reinterpret_cast<int (*)()>(::dlsym(nvml, "nvmlInit_v2"));
  auto* const count = reinterpret_cast<int (*)(unsigned*)>(::dlsym(nvml, "nvmlDeviceGetCount_v2"));
  auto* const stop = reinterpret_cast<int (*)()>(::dlsym(nvml, "nvmlShutdown"));
  if (start == nullptr || count == nullptr || stop == nullptr || start() != 0) return 0;
  unsigned found = 0;
  const bool counted = count(&found) == 0;
  stop();
  return counted ? found : 0;
}

}  // namespace

std::vector<std::string> visible_gpus() {
  std::vector<std::string> gpus;
  if (const char* listed = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream list(listed);
    for (std::string gpu; std::getline(list, gpu, ',');) gpus.push_back(gpu);
  } else {
    for (unsigned i = 0, count = count_with_nvml(); i < count; ++i)
      gpus.push_back(std::to_string(i));
  }
  return gpus;
}

}  // namespace libatoll::cli
