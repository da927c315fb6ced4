#pragma once

#include "net/env.h"

namespace libatoll::net {

/// For a socket that has just connected: BBR in place of CUBIC or Reno if the round trip is long,
/// and the other way round if it is short. Any other control stays, as does one that the system
/// insists on.
void choose_congestion_control(int fd);

Traffic traffic_of(int fd);

}  // namespace libatoll::net
