#pragma once

#include <string>

namespace libatoll::engines {

/// This process among those that an MPI launcher started.
class MpiJob {
 public:
  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// Whether MPI was started with MPI_THREAD_MULTIPLE everywhere, which the mpi engine needs.
  virtual bool threaded() const = 0;
  /// Gives every process rank 0's text.
  virtual std::string broadcast(const std::string& text) = 0;

 protected:
  ~MpiJob() = default;
};

/// Loads the module for the MPI that the launcher or the process has, and starts that MPI unless
/// the program did. The first call waits for all the job's processes to make theirs. Throws an
/// Error that says what to install.
MpiJob& join_mpi_job();

}  // namespace libatoll::engines
