#include "cli/remote_host.h"

#include <fmt/core.h>
#include <sys/socket.h>

#include <condition_variable>

#include "launchers/bootstrap.h"

namespace libatoll::cli {
namespace {

constexpr auto kTimeToStart = std::chrono::seconds(60);
constexpr auto kHeartbeatPeriod = std::chrono::seconds(1);
constexpr int kSshFailed = 255;
constexpr int kShellFoundNoProgram = 127;

std::string explain(const Supervisor::Ending& ending) {
  if (ending.status == kSshFailed)
    return "ssh failed. It must log in with no prompt: with a key, and to a host that it knows";
  if (ending.status == kShellFoundNoProgram)
    return fmt::format("it has no {}. Every host needs Atoll at the same path", own_program());
  if (ending.status < 0)
    return fmt::format("no answer in {} s, or ssh was killed", kTimeToStart.count());
  return "`atoll agent` " + ending.text;
}

}  // namespace

RemoteHost::RemoteHost(Supervisor& supervisor, const std::vector<std::string>& command,
                       const Orders& orders, std::function<void(int slot)> on_end)
    : supervisor_(supervisor), name_(orders.peers.host), on_end_(std::move(on_end)) {
  for (int i = 0; i < orders.peers.count; ++i) running_.insert(orders.peers.first_slot + i);
  Child child = Child::start(command, {{"SSH_ASKPASS_REQUIRE", "never"}}, Child::Input::socket);
  pid_ = child.pid;
  input_ = std::move(child.in);
  supervisor.add(pid_, {.out = {std::move(child.out), stdout, ""},
                        .err = {std::move(child.err), stderr, "",
                                [this](std::string_view line) { return take_event(line); }},
                        .on_end = [this](const auto& ending) { on_agent_ended(ending); },
                        .forward =
                            [this](int number) {
                              if (started_) send(std::string(1, static_cast<char>(number)));
                              return started_;
                            },
                        .kill_at = Supervisor::Clock::now() + kTimeToStart});
  send(orders.encode());
  heart_ = std::jthread([this](const std::stop_token& done) {
    std::mutex unshared;
    std::unique_lock lock(unshared);
    std::condition_variable_any alarm;
    while (!alarm.wait_for(lock, done, kHeartbeatPeriod, [&] { return done.stop_requested(); }))
      send({&kHeartbeat, 1});
  });
}

void RemoteHost::send(std::string_view bytes) {
  const std::lock_guard lock(mutex_);
  unsent_ += bytes;
  const ssize_t sent =
      ::send(input_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent >= 0 || errno != EAGAIN) unsent_.erase(0, sent >= 0 ? sent : unsent_.size());
}

bool RemoteHost::take_event(std::string_view line) {
  if (line.starts_with(kStarted)) {
    started_ = true;
    supervisor_.cancel_kill(pid_);
    return true;
  }
  if (line.starts_with(kEnded)) {
    const int slot = std::atoi(std::string(line.substr(kEnded.size())).c_str());
    if (running_.erase(slot) > 0) on_end_(slot);
    return true;
  }
  // A login script may have left a line unfinished before this one.
  const std::size_t failure = started_ ? std::string_view::npos : line.find(kFailed);
  if (failure == std::string_view::npos) return false;
  reason_ = line.substr(failure + kFailed.size());
  reason_.erase(reason_.find_last_not_of("\r\n") + 1);
  return true;
}

void RemoteHost::on_agent_ended(const Supervisor::Ending& ending) {
  failed_ = ending.status != 0 || !running_.empty();
  if (supervisor_.stopping()) return;
  if (!started_) {
    say(fmt::format("cannot start peers on {}: {}", name_,
                    reason_.empty() ? explain(ending) : reason_));
    return supervisor_.stop(SIGTERM);
  }
  for (const int slot : running_) {
    on_end_(slot);
    say(fmt::format("lost {} with the connection to {}", launchers::peer_name(slot), name_));
  }
}

}  // namespace libatoll::cli
