// A step of a Slurm job. A batch script is no step, so a program that it starts runs alone.

#include <fmt/core.h>
#include <unistd.h>

#include <filesystem>

#include "atoll/error.h"
#include "launchers/host_socket.h"
#include "launchers/job.h"
#include "launchers/shared_folder.h"

namespace libatoll::launchers {
namespace {

// With `srun --pty -n 4 bash`, the other three tasks never run what is typed into the first.
bool typed_into_a_shell(const Job& job) {
  return job.rank == 0 && !variable("SLURM_PTY_PORT").empty() &&
         variable("SLURM_TASK_PID") != std::to_string(::getpid());
}

bool can_start_mpi(const Job& job) {
  try {
    start_mpi(job);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

std::optional<Job> find_srun_job(bool avoid_mpi) {
  std::optional<Job> job = job_from("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  if (!job || typed_into_a_shell(*job)) return std::nullopt;
  job->id = fmt::format("{}.{}.{}", variable("SLURM_JOB_ID"), variable("SLURM_STEP_ID"),
                        variable("SLURM_SRUN_COMM_PORT"));
  job->has_mpi = !variable("PMIX_RANK").empty() || !variable("PMI_FD").empty();
  job->one_host = variable("SLURM_STEP_NUM_NODES") == "1";
  if (job->one_host) {
    job->broadcast = broadcast_on_host;
    return job;
  }

  std::string shared = variable("ATOLL_SHARED_DIR");
  if (shared.empty()) shared = variable("SLURM_SUBMIT_DIR");
  job->node = variable("SLURM_NODEID");
  job->scratch = std::filesystem::absolute(std::filesystem::path(shared) / (".atoll-" + job->id));
  job->broadcast = [avoid_mpi](const Job& own, const std::string& text, Wait& wait) {
    if (own.has_mpi && !avoid_mpi && can_start_mpi(own)) return start_mpi(own).broadcast(text);
    return broadcast_on_board(*open_shared_folder(own, wait), own, text, wait);
  };
  return job;
}

}  // namespace libatoll::launchers
