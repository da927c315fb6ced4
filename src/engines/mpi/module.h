#pragma once

#include "engines/mpi_job.h"

namespace libatoll::engines::mpi {

/// What the core gets from an MPI module.
class Module {
 public:
  virtual MpiJob& join() const = 0;

 protected:
  ~Module() = default;
};

/// The one that fits this process. Throws an Error that says what to install.
const Module& load();

}  // namespace libatoll::engines::mpi
