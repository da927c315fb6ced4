#include "kernels/replica.h"

#include "kernels/cpu/replica.h"
#include "kernels/gpu_module.h"
#include "kernels/layout.h"

namespace libatoll::kernels {

std::unique_ptr<Replica> make_replica(std::span<const TensorView> parameters,
                                      Compression compression, ThreadPool& pool,
                                      Residence residence) {
  Layout layout(parameters, compression);
  if (layout.place().on_host()) return cpu::make_replica(std::move(layout), pool);
  return gpu_module().make_replica(std::move(layout), residence);
}

}  // namespace libatoll::kernels
