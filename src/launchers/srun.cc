// A step of a Slurm job. A batch script is no step, so a program that it starts runs alone.

#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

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

// A script that a task submits inherits the variables of that task's step. The title of the daemon
// that started the script tells the two apart.
bool in_a_batch_script() {
  std::ifstream status("/proc/" + variable("SLURM_TASK_PID") + "/status");
  std::string word;
  while (status >> word && word != "PPid:") {
  }
  std::string title;
  if (status >> word) std::getline(std::ifstream("/proc/" + word + "/cmdline"), title, '\0');
  return title.starts_with("slurmstepd") && title.find(".batch") != std::string::npos;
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
  if (!job || typed_into_a_shell(*job) || in_a_batch_script()) return std::nullopt;
  job->id = fmt::format("{}.{}.{}", variable("SLURM_JOB_ID"), variable("SLURM_STEP_ID"),
                        variable("SLURM_SRUN_COMM_PORT"));
  job->has_mpi = !variable("PMIX_RANK").empty() || !variable("PMI_FD").empty();
  job->cores = std::strtoul(variable("SLURM_CPUS_PER_TASK").c_str(), nullptr, 10);
  job->one_host = variable("SLURM_STEP_NUM_NODES") == "1";
  if (job->one_host) {
    job->broadcast = broadcast_on_host(job->id);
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
