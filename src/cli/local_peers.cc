#include "cli/local_peers.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "atoll/error.h"
#include "base/thread_pool.h"
#include "cli/gpus.h"
#include "launchers/bootstrap.h"

namespace libatoll::cli {
namespace {

// Programs log their environment, so it gets a path. This file goes with the process that holds it.
net::Fd hold_in_memory(const std::string& invite) {
  net::Fd fd([] { return ::memfd_create("atoll-invite", MFD_CLOEXEC); });
  if (!fd || ::fchmod(fd.get(), 0600) != 0 ||
      ::write(fd.get(), invite.data(), invite.size()) != std::ssize(invite)) {
    throw Error("cannot store the invite: " + net::last_error());
  }
  return fd;
}

std::vector<std::string> resolve(std::vector<std::string> command) {
  if (command[0] == "atoll") command[0] = own_program();
  if (!command[0].ends_with(".py")) return command;
  if (::access(command[0].c_str(), R_OK) != 0) {
    throw Error(fmt::format("cannot read {}: {}", command[0], net::last_error()));
  }
  command.insert(command.begin(), find_python());
  return command;
}

}  // namespace

LocalPeers::LocalPeers(Supervisor& supervisor, const PeersPlan& plan,
                       std::function<void(int slot)> on_end)
    : invite_(hold_in_memory(plan.invite)), on_end_(std::move(on_end)) {
  const std::vector<std::string> command = resolve(plan.command);
  std::map<std::string, std::string> environment{
      {"ATOLL_INVITE", fmt::format("/proc/{}/fd/{}", ::getpid(), invite_.get())}};
  const auto suggest = [&](const char* name, const std::string& value) {
    if (std::getenv(name) == nullptr) environment[name] = value;
  };
  suggest("OMP_NUM_THREADS", std::to_string(std::max<std::size_t>(usable_cores() / plan.count, 1)));
  suggest("PYTHONUNBUFFERED", "1");
  const std::vector<std::string> gpus = visible_gpus();
  const std::string where = plan.host.empty() ? "" : " on " + plan.host;

  for (int i = 0; i < plan.count; ++i) {
    const int slot = plan.first_slot + i;
    const std::string name = launchers::peer_name(slot);
    environment["ATOLL_NAME"] = name;
    if (!gpus.empty()) environment["CUDA_VISIBLE_DEVICES"] = gpus[i % gpus.size()];
    Child child = Child::start(command, environment);
    const auto ended = [=, this, &supervisor](const Supervisor::Ending& ending) {
      on_end_(slot);
      if (ending.status == 0) return;
      failed_ = true;
      if (!supervisor.stopping()) say(fmt::format("{} {}{}", name, ending.text, where));
    };
    const std::string prefix = '[' + name + "] ";
    supervisor.add(child.pid, {{std::move(child.out), stdout, plan.prefix_output ? prefix : ""},
                               {std::move(child.err), stderr, prefix},
                               ended});
    say(fmt::format("started {} (pid {}){}", name, child.pid, where));
  }
}

}  // namespace libatoll::cli
