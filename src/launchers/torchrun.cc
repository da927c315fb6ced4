// torchrun, and whatever else sets the variables of torch.distributed.

#include <fmt/core.h>

#include "atoll/error.h"
#include "launchers/host_socket.h"
#include "launchers/job.h"
#include "launchers/torch_store.h"

namespace libatoll::launchers {
namespace {

net::Address store_address() {
  const std::string host = variable("MASTER_ADDR");
  const std::string port = variable("MASTER_PORT");
  if (host.empty() || port.empty()) {
    throw Error(
        "RANK and WORLD_SIZE say that this is one of several processes, but there is no invite, "
        "and MASTER_ADDR or MASTER_PORT is not set. Start it with torchrun or `atoll launch`");
  }
  const bool bare_ipv6 = host.find(':') != std::string::npos && !host.starts_with('[');
  return net::Address::parse((bare_ipv6 ? '[' + host + ']' : host) + ':' + port,
                             "MASTER_ADDR:MASTER_PORT");
}

}  // namespace

std::optional<Job> find_torchrun_job() {
  std::optional<Job> job = job_from("torchrun", "RANK", "WORLD_SIZE");
  if (!job || job->size == 1) return job;
  const net::Address store = store_address();
  const std::string here = variable("LOCAL_WORLD_SIZE");
  job->id = fmt::format("{} {}", store.to_string(), variable("TORCHELASTIC_RUN_ID"));
  job->one_host = here.empty() ? store.is_loopback() : here == variable("WORLD_SIZE");
  if (job->one_host) {
    // Anyone who can reach the store can read it, so it is used only where it must be.
    job->broadcast = broadcast_on_host(job->id);
    return job;
  }
  job->node = variable("GROUP_RANK");
  job->broadcast = [store](const Job& own, const std::string& text, Wait& wait) {
    return broadcast_on_board(*open_torch_store(store, wait), own, text, wait);
  };
  return job;
}

}  // namespace libatoll::launchers
