#pragma once

#include <memory>

#include "kernels/fragments.h"

namespace libatoll::kernels::cpu {

/// With lent memory, it cannot swap.
std::unique_ptr<Replica> make_replica(Layout layout, ThreadPool& pool, const Lent& lent = {});

}  // namespace libatoll::kernels::cpu
