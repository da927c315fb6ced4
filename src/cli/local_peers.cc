#include "cli/local_peers.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "atoll/error.h"
#include "base/thread_pool.h"
#include "cli/gpus.h"
#include "launchers/bootstrap.h"
#include "net/env.h"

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

std::string path_of(const net::Fd& fd) {
  return fmt::format("/proc/{}/fd/{}", ::getpid(), fd.get());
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

void PeersPlan::take_next(int peers, int restarts_each) {
  first += std::exchange(count, peers);
  restarts.clear();
  for (int number = first; number < first + count; ++number) restarts[number] = restarts_each;
}

std::string PeersPlan::name_of(int number) const {
  return family.empty() ? launchers::peer_name(number) : fmt::format("{}-{}", family, number);
}

LocalPeers::LocalPeers(Supervisor& supervisor, PeersPlan plan, OnPeerEnd on_end,
                       std::function<void(int number)> on_restart)
    : supervisor_(supervisor),
      plan_(std::move(plan)),
      on_end_(std::move(on_end)),
      on_restart_(std::move(on_restart)),
      gpus_(visible_gpus()),
      where_(plan_.host.empty() ? "" : " on " + plan_.host) {
  plan_.command = resolve(plan_.command);
  if (plan_.invite_file.empty()) {
    invite_ = hold_in_memory(plan_.invite);
    plan_.invite_file = path_of(invite_);
  }
  if (!plan_.guest_invite.empty()) guest_invite_ = hold_in_memory(plan_.guest_invite);
  const auto suggest = [&](const char* name, const std::string& value) {
    if (std::getenv(name) == nullptr) environment_[name] = value;
  };
  suggest("OMP_NUM_THREADS",
          std::to_string(std::max<std::size_t>(usable_cores() / plan_.count, 1)));
  suggest("PYTHONUNBUFFERED", "1");
  for (const auto& [number, left] : plan_.restarts) start(number);
}

void LocalPeers::start(int number) {
  const std::string name = plan_.name_of(number);
  environment_["ATOLL_NAME"] = name;
  environment_["ATOLL_INVITE"] =
      guest_invite_ && number >= plan_.first_guest ? path_of(guest_invite_) : plan_.invite_file;
  if (!gpus_.empty())
    environment_["CUDA_VISIBLE_DEVICES"] = gpus_[(number - plan_.first) % gpus_.size()];
  backoffs_.try_emplace(number);
  Child child = Child::start(plan_.command, environment_);
  const auto ended = [this, number](const Supervisor::Ending& ending) {
    ending.status == 0 ? on_end_(number, true) : on_death(number, ending.text);
  };
  const std::string prefix = '[' + name + "] ";
  supervisor_.add(child.pid, {{std::move(child.out), stdout, plan_.prefix_output ? prefix : ""},
                              {std::move(child.err), stderr, prefix},
                              ended});
  say(fmt::format("started {} (pid {}){}", name, child.pid, where_));
}

void LocalPeers::on_death(int number, const std::string& how) {
  if (supervisor_.stopping()) return on_end_(number, false);
  const std::string news = fmt::format("{} {}{}", plan_.name_of(number), how, where_);
  int& left = plan_.restarts.at(number);
  if (left == 0) {
    on_end_(number, false);
    return say(news);
  }
  const auto pause = backoffs_.at(number).next();
  say(fmt::format("{}; restarting it in {:g} s ({} left after that)", news, net::seconds(pause),
                  --left));
  supervisor_.after(pause, [this, number] { restart(number); });
}

void LocalPeers::restart(int number) {
  if (supervisor_.stopping()) return on_end_(number, false);
  if (on_restart_) on_restart_(number);
  try {
    start(number);
  } catch (const Error& error) {  // The others go on.
    on_death(number, fmt::format("did not start ({})", error.what()));
  }
}

}  // namespace libatoll::cli
