// Chooses between the modules for Open MPI and for MPICH and its relatives.

#include <dlfcn.h>

#include <cstdlib>

#include "atoll/error.h"
#include "base/module.h"
#include "engines/mpi/module.h"

namespace libatoll::engines {
namespace mpi {
namespace {

const Module& load_openmpi() {
  return load_module<Module>("libatoll_openmpi.so", "atoll_mpi_module",
                             "Atoll has no module for Open MPI. Install libopenmpi-dev and "
                             "pkgconf, then install Atoll again");
}

const Module& load_mpich() {
  return load_module<Module>("libatoll_mpich.so", "atoll_mpi_module",
                             "Atoll has no module for MPICH. Install libmpich-dev and pkgconf, "
                             "then install Atoll again");
}

// A library that is found also becomes global, so that the module binds to it even if it was linked
// with another of that interface.
bool has_library(const char* name) {
  return dlopen(name, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL) != nullptr;
}

bool has_variable(const char* name) { return std::getenv(name) != nullptr; }

const Module& choose() {
  if (has_library("libmpi.so.40")) return load_openmpi();
  if (has_library("libmpich.so.12") || has_library("libmpi.so.12")) return load_mpich();
  if (has_variable("OMPI_COMM_WORLD_SIZE")) return load_openmpi();
  if (has_variable("PMI_RANK") || has_variable("PMI_ID")) return load_mpich();
  if (has_variable("PMIX_RANK")) return load_openmpi();
  throw Error(
      "the mpi engine needs an MPI launcher. Start the program with mpirun, or with srun "
      "--mpi=pmix or --mpi=pmi2");
}

}  // namespace

const Module& load() {
  static const Module& loaded = choose();
  return loaded;
}

}  // namespace mpi

MpiJob& join_mpi_job() { return mpi::load().join(); }

}  // namespace libatoll::engines
