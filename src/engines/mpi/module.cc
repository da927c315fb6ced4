#include "engines/mpi/module.h"

#include <cstring>

#include "engines/mpi/job.h"

namespace libatoll::engines::mpi {
namespace {

class LoadedModule final : public Module {
 public:
  MpiJob& join() const override { return Job::join(); }
};

}  // namespace
}  // namespace libatoll::engines::mpi

extern "C" [[gnu::visibility("default")]] const void* atoll_mpi_module(const char* version) {
  if (std::strcmp(version, ATOLL_VERSION) != 0) return nullptr;
  static const libatoll::engines::mpi::LoadedModule module;
  return static_cast<const libatoll::engines::mpi::Module*>(&module);
}
