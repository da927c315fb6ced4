#pragma once

#include "net/env.h"

namespace libatoll::net {

/// Asks for BBR on a socket that has just connected, if its round trip is long and its control is
/// CUBIC or Reno. Where the system does not allow that, nothing changes.
void choose_congestion_control(int fd);

Traffic traffic_of(int fd);

}  // namespace libatoll::net
