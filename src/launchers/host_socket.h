#pragma once

#include "launchers/job.h"

namespace libatoll::launchers {

/// For a job on one host, where no other has its `name`. It goes over an abstract Unix socket,
/// which leaves no file, and whose ends make sure that they run as one user.
Job::Broadcast broadcast_on_host(const std::string& name);

}  // namespace libatoll::launchers
