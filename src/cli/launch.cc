#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <list>

#include "base/log.h"
#include "cli/host_list.h"
#include "cli/hosted_coordinator.h"
#include "cli/joining.h"
#include "cli/local_peers.h"
#include "cli/options.h"
#include "cli/remote_host.h"
#include "cli/ssh.h"
#include "launchers/bootstrap.h"

namespace libatoll::cli {
namespace {

using launchers::variable;

// Beyond --silence, so that peers that are cut off can first say so and save their work.
constexpr int kSecondsOfGrace = 5;

// Peers inherit this process's environment.
void export_variables(const LaunchOptions& options) {
  for (const std::string& text : options.variables) {
    const std::size_t equals = text.find('=');
    const std::string name = text.substr(0, equals);
    if (name.empty()) throw std::invalid_argument("--env takes NAME or NAME=VALUE");
    if (equals != std::string::npos) ::setenv(name.c_str(), text.c_str() + equals + 1, 1);
    if (std::getenv(name.c_str()) == nullptr)
      throw std::invalid_argument(fmt::format("--env names {}, which is not set", name));
  }
  if (!options.engine.empty()) ::setenv("ATOLL_ENGINE", options.engine.c_str(), 1);
  ::unsetenv("ATOLL_ONE_JOB");
  const std::string engine = variable("ATOLL_ENGINE");
  if (options.coordinator.guests > 0 && !engine.empty() && engine != "stream")
    throw std::invalid_argument(
        "--guests needs the stream engine, the only one that authenticates");
  if (!options.hosts.empty() || !options.invite.empty() || options.coordinator.guests > 0) return;
  ::setenv("ATOLL_ONE_JOB", "1", 1);
  // Clusters often export another interface. Unless NCCL was named, it must open no port on one.
  if (variable("ATOLL_ENGINE").empty()) ::setenv("NCCL_SOCKET_IFNAME", "lo", 1);
}

std::string as_mpirun(const LaunchOptions& options, const std::vector<Host>& hosts) {
  std::string text = fmt::format("mpirun -n {}", options.coordinator.peers);
  for (const Host& host : hosts)
    text += fmt::format("{}{}:{}", &host == hosts.data() ? " -host " : ",", host.name, host.peers);
  if (options.command[0].ends_with(".py")) text += ' ' + shell_quote(find_python());
  for (const std::string& word : options.command) text += ' ' + shell_quote(word);
  return text;
}

// The path by which the user came here is more likely than its target to exist on other hosts.
std::string working_folder() {
  std::error_code ignored;
  const std::filesystem::path typed = variable("PWD");
  const bool current = typed.is_absolute() && std::filesystem::equivalent(typed, ".", ignored);
  return current ? typed : std::filesystem::current_path();
}

}  // namespace

int launch(LaunchOptions options) {
  log::configure(log::Level::warning);
  if (options.command[0].starts_with('-')) {
    throw std::invalid_argument(
        fmt::format("launch has no option {}; see atoll launch --help", options.command[0]));
  }
  CoordinatorOptions& settings = options.coordinator;
  std::vector<Host> hosts;
  if (!options.hosts.empty()) {
    hosts = parse_hosts(options.hosts, std::exchange(settings.peers, 0));
    for (const Host& host : hosts) settings.peers += host.peers;
  } else {
    if (settings.peers == 0) throw std::invalid_argument("-n is required: how many peers?");
    settings.listen = "127.0.0.1:0";
  }
  if (settings.guests >= settings.peers) {
    throw std::invalid_argument(
        fmt::format("--guests {} leaves no owner among {} peers", settings.guests, settings.peers));
  }
  export_variables(options);
  if (variable("ATOLL_ENGINE") == "mpi") {
    throw std::invalid_argument(
        "only MPI's own launcher can start peers for the mpi engine. Run: " +
        as_mpirun(options, hosts));
  }

  PeersPlan plan{.command = options.command, .prefix_output = options.prefix_output};
  const bool joining = !options.invite.empty();
  if (joining) {
    plan.family = family_name(options.name);
    plan.invite = read_invite(options.invite);
    if (std::filesystem::is_regular_file(options.invite) && !options.invite.starts_with("/dev/"))
      plan.invite_file = std::filesystem::absolute(options.invite);
  }

  Supervisor supervisor(options.stop_timeout);
  std::optional<HostedCoordinator> coordinator;
  if (!joining) plan.invite = coordinator.emplace(options_for_launch(settings)).invite().encode();
  if (settings.guests > 0) {
    plan.guest_invite = coordinator->guest_invite().encode();
    plan.first_guest = settings.peers - settings.guests;
  }
  bool failed = false;
  // No process of that name will follow, so the coordinator cannot take this for news of one.
  const auto on_end = [&](int number, bool succeeded) {
    failed |= !succeeded;
    if (coordinator) coordinator->on_process_ended(plan.name_of(number));
  };
  std::optional<LocalPeers> local;
  std::list<RemoteHost> remote;
  if (hosts.empty()) {
    plan.take_next(settings.peers, options.restarts);
    local.emplace(supervisor, plan, on_end);
  }
  for (const Host& host : hosts) {
    plan.host = host.name;
    plan.take_next(host.peers, options.restarts);
    // A host of guests alone never sees the owners' invite.
    if (settings.guests > 0 && plan.first >= plan.first_guest) plan.invite = plan.guest_invite;
    const Orders orders{plan,
                        working_folder(),
                        portable_environment(options.variables),
                        static_cast<int>(std::ceil(settings.silence)) + kSecondsOfGrace,
                        options.stop_timeout,
                        !joining};
    remote.emplace_back(supervisor, agent_command(host.name, options, orders.silence), orders,
                        on_end);
  }

  const int stopped_by = supervisor.run();
  if (coordinator && coordinator->failed()) return 1;
  if (stopped_by != 0) return 128 + stopped_by;
  return failed || std::ranges::any_of(remote, &RemoteHost::failed) ? 1 : 0;
}

}  // namespace libatoll::cli
