// The mpirun of Open MPI, and Hydra, which is that of MPICH and the libraries made from it.

#include <fmt/core.h>
#include <sys/socket.h>

#include <cstdlib>

#include "atoll/error.h"
#include "launchers/host_socket.h"
#include "launchers/job.h"

namespace libatoll::launchers {
namespace {

// Hydra gives a job no name. But one proxy starts all its processes on a host, and gives each a
// socket to itself.
std::string hydra_proxy() {
  const std::string fd = variable("PMI_FD");
  ucred proxy{};
  socklen_t length = sizeof(proxy);
  if (!fd.empty()) ::getsockopt(std::atoi(fd.c_str()), SOL_SOCKET, SO_PEERCRED, &proxy, &length);
  return proxy.pid > 0 ? std::to_string(proxy.pid) : "";
}

std::string broadcast_by_mpi(const Job& job, const std::string& text, Wait&) {
  try {
    return start_mpi(job).broadcast(text);
  } catch (const Error& error) {
    throw Error(fmt::format("the peers of this job can find each other only through MPI. {}",
                            error.what()));
  }
}

}  // namespace

std::optional<Job> find_mpirun_job() {
  std::optional<Job> job = job_from("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  std::string here = variable("OMPI_COMM_WORLD_LOCAL_SIZE");
  std::string meeting = variable("PMIX_NAMESPACE") + variable("PMIX_SERVER_TMPDIR");
  if (job) {
    job->id = meeting;
  } else {
    // srun sets the other two as well.
    here = variable("MPI_LOCALNRANKS");
    if (!here.empty()) job = job_from("mpirun", "PMI_RANK", "PMI_SIZE");
    if (!job) return job;
    job->id = fmt::format("{} {}", job->size, variable("PMI_FD"));
    // MPI closes that socket when it ends.
    static const std::string proxy = hydra_proxy();
    meeting = proxy;
  }
  job->has_mpi = true;
  job->one_host = here == std::to_string(job->size);
  job->broadcast =
      job->one_host && !meeting.empty() ? broadcast_on_host(meeting) : broadcast_by_mpi;
  return job;
}

}  // namespace libatoll::launchers
