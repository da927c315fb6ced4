#pragma once

#include <memory>

#include "kernels/layout.h"
#include "kernels/replica.h"

namespace libatoll::kernels::cpu {

std::unique_ptr<Replica> make_replica(Layout layout, ThreadPool& pool);

}  // namespace libatoll::kernels::cpu
