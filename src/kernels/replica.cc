#include "kernels/replica.h"

#include "kernels/cpu/replica.h"
#include "kernels/gpu/replica.h"
#include "kernels/layout.h"

namespace libatoll::kernels {

std::unique_ptr<Replica> make_replica(std::span<const TensorView> parameters,
                                      Compression compression, ThreadPool& pool,
                                      Residence residence) {
  Layout layout(parameters, compression);
  if (layout.place().on_host()) return cpu::make_replica(std::move(layout), pool);
  return gpu::make_replica(std::move(layout), pool, residence);
}

}  // namespace libatoll::kernels
