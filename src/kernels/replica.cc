#include "kernels/replica.h"

#include "kernels/cpu/replica.h"
#include "kernels/elsewhere.h"
#include "kernels/fragments.h"
#include "kernels/gpu/replica.h"

namespace libatoll::kernels {

std::unique_ptr<Replica> make_replica(std::span<const TensorView> parameters,
                                      Compression compression, ThreadPool& pool,
                                      Residence residence, const Division& division) {
  if (!parameters.empty() && parameters[0].place.elsewhere != nullptr)
    return parameters[0].place.elsewhere->make_replica(compression, division);
  if (division.fragments > 1 || division.freezes)
    return make_fragments(parameters, compression, pool, residence, division);
  Layout layout(parameters, compression, division.origin);
  if (layout.place().on_host()) return cpu::make_replica(std::move(layout), pool);
  return gpu::make_replica(std::move(layout), pool, residence);
}

}  // namespace libatoll::kernels
