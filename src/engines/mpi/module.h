#pragma once

#include "engines/engine.h"
#include "engines/mpi_job.h"
#include "engines/pipe.h"

namespace libatoll::engines::mpi {

/// An engine in the job. A process that connects again has a new one, with the next serial number.
struct Endpoint {
  int rank = 0;
  unsigned serial = 0;
};

/// What the core gets from an MPI module.
class Module {
 public:
  virtual MpiJob& join() const = 0;
  /// The same in all processes of the job, and in no other.
  virtual std::uint64_t job_id() const = 0;
  /// How long a process may fail to answer before it ends the job.
  virtual void set_silence(net::Duration silence) const = 0;

  /// A pipe with `bytes` of memory.
  virtual std::unique_ptr<Pipe> open_pipe(unsigned own_serial, Endpoint other,
                                          std::size_t bytes) const = 0;

  virtual bool offers(const NativeCall& call) const = 0;
  /// `ranks` are MPI's for the call's peers.
  virtual void run(const NativeCall& call, std::span<const int> ranks,
                   const Engine::Await& await) const = 0;

 protected:
  ~Module() = default;
};

/// The one that fits this process. Throws an Error that says what to install.
const Module& load();

}  // namespace libatoll::engines::mpi
