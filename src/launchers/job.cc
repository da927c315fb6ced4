#include "launchers/job.h"

#include <fmt/core.h>

#include <charconv>
#include <cstdlib>

#include "atoll/error.h"
#include "base/log.h"

namespace libatoll::launchers {
namespace {

int number_in(const char* name, int least, int most) {
  const std::string text = variable(name);
  const char* end = text.data() + text.size();
  int number = 0;
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc{} || stop != end || number < least || number > most) {
    throw Error(fmt::format("{} is '{}', and must be a number from {} to {}", name,
                            log::printable(text), least, most));
  }
  return number;
}

}  // namespace

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::optional<Job> job_from(const char* launcher, const char* rank, const char* size) {
  if (variable(rank).empty() || variable(size).empty()) return std::nullopt;
  const int count = number_in(size, 1, 1 << 16);
  return Job{.launcher = launcher, .rank = number_in(rank, 0, count - 1), .size = count};
}

engines::MpiJob& start_mpi(const Job& job) {
  engines::MpiJob& mpi = engines::join_mpi_job();
  if (mpi.rank() != job.rank || mpi.size() != job.size) {
    throw Error(fmt::format(
        "{} made this process rank {} of {}, but MPI sees rank {} of {}. Use the launcher that "
        "belongs to the MPI library",
        job.launcher, job.rank, job.size, mpi.rank(), mpi.size()));
  }
  return mpi;
}

// Variables are inherited, so they do not say which launcher is inside which. This order is the one
// in which they are nested in practice.
std::optional<Job> find_job(bool avoid_mpi) {
  std::optional<Job> torch = find_torchrun_job();
  if (torch && !variable("TORCHELASTIC_RUN_ID").empty()) return torch;
  std::optional<Job> outer = find_mpirun_job();
  if (!outer) outer = find_srun_job(avoid_mpi);
  // Scripts often copy the launcher's numbers into RANK and WORLD_SIZE, for torch.distributed.
  if (torch && !(outer && outer->size == torch->size)) return torch;
  if (outer) return outer;

  // Such a job would otherwise train as so many groups of one.
  if (std::strtol(variable("WORLD_SIZE").c_str(), nullptr, 10) > 1) {
    throw Error(
        "WORLD_SIZE says that this is one of several processes, but RANK is not set and there is "
        "no invite. Start it with torchrun or `atoll launch`, or unset WORLD_SIZE");
  }
  return std::nullopt;
}

}  // namespace libatoll::launchers
