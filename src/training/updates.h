#pragma once

#include <span>
#include <string>

#include "group/wire.h"
#include "kernels/replica.h"

namespace libatoll::training {

/// NCCL failed with no peer lost. This peer will not ask for it again.
struct NcclFailed {
  std::string reason;
};

/// Leaves the weighted mean of the peers' updates in the replica, unless the verdict on this peer's
/// own is not ok. `weights` sum to 1, by rank.
kernels::Verdict exchange_updates(Wire& wire, DeviceLinks& links, kernels::Replica& replica,
                                  const coordinator::Begin& begin, const kernels::OuterStep& step,
                                  std::span<const double> weights);

}  // namespace libatoll::training
