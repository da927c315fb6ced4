#pragma once

#include <span>

#include "engines/engine.h"

namespace libatoll::engines::mpi {

bool offers(const NativeCall& call);

/// Blocks until MPI is done. `ranks` are the job's for the call's peers.
void run_collective(const NativeCall& call, std::span<const int> ranks);

}  // namespace libatoll::engines::mpi
