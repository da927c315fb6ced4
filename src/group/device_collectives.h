#pragma once

#include "group/operations.h"

/// The collectives on GPU tensors, with no stop on the host.
namespace libatoll::collectives::on_device {

/// The host, unless all arrays are on a GPU, the device engine is to be used, and it can do what
/// the call asks. A peer alone needs no engine.
Opening::Route route_of(const Wire& wire, const Call& call, const Terms& terms);

/// For a call that no peer routes through the host. Gives false, having written nothing, if it must
/// go there after all.
bool perform(Wire& wire, const Call& call, const Terms& terms, Opening& opening);

}  // namespace libatoll::collectives::on_device
