#pragma once

#include <string>

#include "coordinator/messages.h"

namespace libatoll::engines::gloo {

/// The one address of this host on which Gloo listens for a peer on another: that of the interface
/// that GLOO_SOCKET_IFNAME names, or else of the one that leads to the peer. Throws Error.
std::string address_towards(const coordinator::Contact& peer);

}  // namespace libatoll::engines::gloo
