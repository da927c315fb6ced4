#pragma once

#include <functional>
#include <optional>
#include <string>

#include "engines/mpi_job.h"
#include "launchers/wait.h"

namespace libatoll::launchers {

/// This process among those that torchrun, mpirun or srun started together.
struct Job {
  /// Every process calls it, and gets rank 0's text.
  using Broadcast = std::function<std::string(const Job&, const std::string& text, Wait&)>;

  std::string launcher;
  std::string id;  ///< Tells it from a job around it. This process's children find the same.
  int rank = 0;
  int size = 1;
  bool one_host = true;
  bool has_mpi = false;   ///< MPI can start in it.
  std::size_t cores = 0;  ///< That are this process's alone, or 0 if the launcher does not say.
  /// The launcher's name for this node, if it can put several on one machine.
  std::string node;
  /// A folder that `broadcast` makes on rank 0, and leaves if that process is killed.
  std::string scratch;
  Broadcast broadcast;
};

/// The job of the innermost launcher, from the environment. `avoid_mpi` asks for a broadcast that
/// does not start MPI, where there is one. Throws Error if the variables make no sense.
std::optional<Job> find_job(bool avoid_mpi);

std::optional<Job> find_torchrun_job();
std::optional<Job> find_mpirun_job();
std::optional<Job> find_srun_job(bool avoid_mpi);

/// Empty if it is not set.
std::string variable(const char* name);
/// A job with the rank and size that these variables hold, if both are set.
std::optional<Job> job_from(const char* launcher, const char* rank, const char* size);
/// Throws Error if it is missing, or sees another job than the launcher does.
engines::MpiJob& start_mpi(const Job& job);

}  // namespace libatoll::launchers
