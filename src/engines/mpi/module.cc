#include "engines/mpi/module.h"

#include <cstring>

#include "engines/mpi/collectives.h"
#include "engines/mpi/job.h"
#include "engines/mpi/pipe.h"

namespace libatoll::engines::mpi {
namespace {

class LoadedModule final : public Module {
 public:
  MpiJob& join() const override { return Job::join(); }
  std::uint64_t job_id() const override { return Job::join().id(); }
  void set_silence(net::Duration silence) const override { Job::join().set_silence(silence); }

  std::unique_ptr<Pipe> open_pipe(unsigned own_serial, Endpoint other,
                                  std::size_t bytes) const override {
    return std::make_unique<MpiPipe>(Job::join(), own_serial, other, bytes);
  }

  bool offers(const NativeCall& call) const override { return mpi::offers(call); }
  void run(const NativeCall& call, std::span<const int> ranks,
           const Engine::Await& await) const override {
    Job::join().together(ranks, await, [&] { run_collective(call, ranks); });
  }
};

}  // namespace
}  // namespace libatoll::engines::mpi

extern "C" [[gnu::visibility("default")]] const void* atoll_mpi_module(const char* version) {
  if (std::strcmp(version, ATOLL_VERSION) != 0) return nullptr;
  static const libatoll::engines::mpi::LoadedModule module;
  return static_cast<const libatoll::engines::mpi::Module*>(&module);
}
