#include "engines/device_engine.h"

#include "base/module.h"

namespace libatoll::engines {

const DeviceEngine& load_nccl() {
  static const DeviceEngine& loaded = load_module<DeviceEngine>(
      "libatoll_nccl.so", "atoll_nccl_module",
      "The nccl engine needs Atoll's NCCL module. Build Atoll where nvcc is on the PATH and nccl.h "
      "is installed");
  return loaded;
}

}  // namespace libatoll::engines
