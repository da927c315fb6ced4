#pragma once

#include "engines/open_engine.h"

namespace libatoll::engines::mpi {

/// Throws an Error that says what to install if the module is missing.
std::unique_ptr<Engine> open(EngineSetup setup);

}  // namespace libatoll::engines::mpi
