#pragma once

// The boundary between the core and libatoll_cuda.so.

#include <memory>
#include <span>

#include "kernels/device.h"
#include "kernels/layout.h"
#include "kernels/replica.h"

namespace libatoll::kernels {

/// The GPU side of device.h and replica.h. Arguments have been checked.
class GpuModule {
 public:
  virtual int count_gpus() const = 0;
  virtual Buffer allocate_pinned(const Place& place, std::size_t bytes) const = 0;
  virtual Buffer allocate_scratch(const Place& place, std::size_t bytes) const = 0;
  virtual std::unique_ptr<Event> record(const Place& place) const = 0;
  virtual void queue_copy(const Place& place, std::byte* to, const std::byte* from,
                          std::size_t bytes) const = 0;
  virtual void finish(const Place& place) const = 0;
  virtual void reduce(const Place& place, DType dtype, Op op,
                      std::span<const std::byte* const> inputs, std::byte* out,
                      std::size_t count) const = 0;
  virtual std::unique_ptr<Replica> make_replica(Layout layout, Residence residence) const = 0;

 protected:
  ~GpuModule() = default;
};

/// The one symbol that the module exports. It returns null for another version of the core.
using GpuModuleEntry = const GpuModule*(const char* version);
inline constexpr const char* kGpuModuleEntry = "atoll_gpu_module";

/// Loads the module on first use, and never unloads it. Throws Error if that fails.
const GpuModule& gpu_module();

}  // namespace libatoll::kernels
