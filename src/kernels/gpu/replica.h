#pragma once

#include <memory>

#include "kernels/fragments.h"

namespace libatoll::kernels::gpu {

/// Never gives `automatic`.
Residence settle(Residence residence, const Layout& layout);

std::unique_ptr<Replica> make_replica(Layout layout, ThreadPool& pool, Residence residence,
                                      const Lent& lent = {});

}  // namespace libatoll::kernels::gpu
