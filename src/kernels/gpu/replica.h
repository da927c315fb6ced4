#pragma once

#include <memory>

#include "kernels/layout.h"
#include "kernels/replica.h"

namespace libatoll::kernels::gpu {

std::unique_ptr<Replica> make_replica(Layout layout, ThreadPool& pool, Residence residence);

}  // namespace libatoll::kernels::gpu
