#pragma once

#include <span>

#include "group/wire.h"
#include "kernels/replica.h"

namespace libatoll::training {

/// Leaves the weighted mean of the peers' updates in the replica, unless the verdict on this peer's
/// own is not ok. `weights` sum to 1, by rank. May throw DeviceLinks::Failed.
kernels::Verdict exchange_updates(Wire& wire, DeviceLinks& links, kernels::Replica& replica,
                                  Compression codec, const coordinator::Begin& begin,
                                  const kernels::OuterStep& step, std::span<const double> weights);

}  // namespace libatoll::training
