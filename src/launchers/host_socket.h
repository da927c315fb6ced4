#pragma once

#include "launchers/job.h"

namespace libatoll::launchers {

/// A Job::Broadcast for one host. It goes over an abstract Unix socket, which leaves no file, and
/// whose ends make sure that they run as one user.
std::string broadcast_on_host(const Job& job, const std::string& text, Wait& wait);

}  // namespace libatoll::launchers
