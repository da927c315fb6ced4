#include <fmt/core.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>

#include "atoll/error.h"
#include "base/log.h"
#include "base/thread_pool.h"
#include "cli/gpus.h"
#include "cli/hosted_coordinator.h"
#include "cli/options.h"
#include "cli/process.h"
#include "cli/relay.h"

namespace libatoll::cli {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

// From a signal until the peers that have not ended by themselves are killed.
constexpr auto kTimeToStop = std::chrono::seconds(5);

// Unlike fmt::print, this does not throw when the reader of the output has gone.
void say(const std::string& text) { std::fputs(("atoll: " + text + '\n').c_str(), stderr); }

class TemporaryFolder {
 public:
  TemporaryFolder() : path_((fs::temp_directory_path() / "atoll-XXXXXX").string()) {
    if (::mkdtemp(path_.data()) == nullptr) {
      throw Error(fmt::format("cannot create {}: {}", path_, net::last_error()));
    }
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

class Peers {
 public:
  explicit Peers(HostedCoordinator& coordinator) : coordinator_(coordinator) {}
  ~Peers() { signal_all(SIGKILL); }

  void start(const std::string& name, const std::vector<std::string>& command,
             const std::map<std::string, std::string>& environment) {
    Child child = Child::start(command, environment);
    const std::string prefix = '[' + name + "] ";
    running_.emplace(
        child.pid,
        Peer{name, {std::move(child.out), stdout, prefix}, {std::move(child.err), stderr, prefix}});
    say(fmt::format("started {} (pid {})", name, child.pid));
  }

  int supervise(const Signals& signals) {
    while (!running_.empty()) {
      std::vector<pollfd> watched{{signals.fd(), POLLIN, 0}};
      std::vector<Relay*> relays{nullptr};
      for (auto& [pid, peer] : running_) {
        for (Relay* relay : {&peer.out, &peer.err}) {
          watched.push_back({relay->fd(), POLLIN, 0});
          relays.push_back(relay);
        }
      }
      ::poll(watched.data(), watched.size(), stopped_by_ != 0 ? 100 : -1);
      for (std::size_t i = 1; i < watched.size(); ++i) {
        if (watched[i].revents != 0) relays[i]->pump();
      }
      if (watched[0].revents != 0) on_signal(signals.next());
      if (stopped_by_ != 0 && Clock::now() > kill_at_) signal_all(SIGKILL);
    }
    if (stopped_by_ != 0 && !coordinator_.failed()) return 128 + stopped_by_;
    return failed_ || coordinator_.failed() ? 1 : 0;
  }

 private:
  struct Peer {
    std::string name;
    Relay out;
    Relay err;
  };

  void signal_all(int number) const {
    for (const auto& [pid, peer] : running_) ::kill(-pid, number);
  }

  void on_signal(int number) {
    if (number == SIGCHLD) return reap();
    if (number == SIGTSTP) {
      // Peers that went on would lose their coordinator.
      signal_all(SIGSTOP);
      ::raise(SIGSTOP);
      return signal_all(SIGCONT);
    }
    if (stopped_by_ != 0) {
      if (number == SIGINT) signal_all(SIGKILL);
      return;
    }
    stopped_by_ = number;
    kill_at_ = Clock::now() + kTimeToStop;
    signal_all(number == SIGINT ? SIGINT : SIGTERM);
  }

  void reap() {
    // Until a peer is reaped its id cannot be reused, so its group can be ended safely.
    siginfo_t info{};
    while (::waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0) {
      const siginfo_t ended = std::exchange(info, {});
      auto entry = running_.extract(ended.si_pid);
      if (entry) ::kill(-ended.si_pid, SIGKILL);
      ::waitpid(ended.si_pid, nullptr, 0);
      if (entry) report(entry.mapped(), ended);
    }
  }

  void report(Peer& peer, const siginfo_t& ended) {
    coordinator_.on_process_ended(peer.name);
    peer.out.drain();
    peer.err.drain();
    const bool exited = ended.si_code == CLD_EXITED;
    if (exited && ended.si_status == 0) return;
    failed_ = true;
    if (stopped_by_ != 0) return;
    const char* signal = exited ? nullptr : ::sigabbrev_np(ended.si_status);
    say(exited ? fmt::format("{} exited with status {}", peer.name, ended.si_status)
               : fmt::format("{} was killed by SIG{}", peer.name,
                             signal != nullptr ? signal : std::to_string(ended.si_status)));
  }

  HostedCoordinator& coordinator_;
  std::map<pid_t, Peer> running_;
  bool failed_ = false;
  int stopped_by_ = 0;
  Clock::time_point kill_at_;
};

std::vector<std::string> resolve(std::vector<std::string> command) {
  if (command[0].starts_with('-')) {
    throw std::invalid_argument(
        fmt::format("launch has no option {}; see atoll launch --help", command[0]));
  }
  if (!command[0].ends_with(".py")) return command;
  if (::access(command[0].c_str(), R_OK) != 0) {
    throw Error(fmt::format("cannot read {}: {}", command[0], net::last_error()));
  }
  command.insert(command.begin(), find_python());
  return command;
}

}  // namespace

int launch(const LaunchOptions& options) {
  log::configure(log::Level::warning);
  const std::vector<std::string> command = resolve(options.command);
  const Signals signals({SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGTSTP});
  std::optional<TemporaryFolder> temporary;
  const std::string folder = options.out.empty() ? temporary.emplace().path() : options.out;

  std::vector<std::string> names;
  names.reserve(options.peers);
  for (int slot = 0; slot < options.peers; ++slot) names.push_back(fmt::format("peer-{}", slot));
  HostedCoordinator coordinator(
      {.folder = fs::absolute(folder),
       .listen = {"127.0.0.1"},
       .settings = {.peers = options.peers, .silence = options.silence, .launched = true},
       .names = names});

  std::map<std::string, std::string> environment{{"ATOLL_INVITE", coordinator.invite_path()},
                                                 {"ATOLL_ONE_JOB", "1"}};
  if (!options.engine.empty()) environment["ATOLL_ENGINE"] = options.engine;
  const auto suggest = [&](const char* name, const std::string& value) {
    if (std::getenv(name) == nullptr) environment[name] = value;
  };
  suggest("OMP_NUM_THREADS",
          std::to_string(std::max<std::size_t>(usable_cores() / options.peers, 1)));
  suggest("PYTHONUNBUFFERED", "1");
  // Clusters often export another interface. Unless NCCL was named, it must open no port on one.
  const char* engine =
      options.engine.empty() ? std::getenv("ATOLL_ENGINE") : options.engine.c_str();
  if (engine == nullptr || *engine == '\0') environment["NCCL_SOCKET_IFNAME"] = "lo";
  const std::vector<std::string> gpus = visible_gpus();

  Peers peers(coordinator);
  for (std::size_t slot = 0; slot < names.size(); ++slot) {
    environment["ATOLL_NAME"] = names[slot];
    if (!gpus.empty()) environment["CUDA_VISIBLE_DEVICES"] = gpus[slot % gpus.size()];
    peers.start(names[slot], command, environment);
  }
  return peers.supervise(signals);
}

}  // namespace libatoll::cli
