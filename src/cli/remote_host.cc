#include "cli/remote_host.h"

#include <fmt/core.h>
#include <sys/socket.h>

#include <condition_variable>

#include "atoll/error.h"
#include "net/env.h"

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

RemoteHost::RemoteHost(Supervisor& supervisor, std::vector<std::string> command, Orders orders,
                       OnPeerEnd on_end)
    : supervisor_(supervisor),
      command_(std::move(command)),
      orders_(std::move(orders)),
      on_end_(std::move(on_end)) {
  connect();
  heart_ = std::jthread([this](const std::stop_token& done) {
    std::mutex unshared;
    std::unique_lock lock(unshared);
    std::condition_variable_any alarm;
    while (!alarm.wait_for(lock, done, kHeartbeatPeriod, [&] { return done.stop_requested(); }))
      send({&kHeartbeat, 1});
  });
}

void RemoteHost::connect() {
  started_ = false;
  reason_.clear();
  Child child = Child::start(command_, {{"SSH_ASKPASS_REQUIRE", "never"}}, Child::Input::socket);
  pid_ = child.pid;
  supervisor_.add(pid_, {.out = {std::move(child.out), stdout, ""},
                         .err = {std::move(child.err), stderr, "",
                                 [this](std::string_view line) { return take_event(line); }},
                         .on_end = [this](const auto& ending) { on_agent_ended(ending); },
                         .forward =
                             [this](int number) {
                               if (started_) send(std::string(1, static_cast<char>(number)));
                               return started_;
                             },
                         .kill_at = Supervisor::Clock::now() + kTimeToStart});
  {
    const std::lock_guard lock(mutex_);
    input_ = std::move(child.in);
    unsent_ = orders_.encode();
  }
  send({});
}

void RemoteHost::reconnect() {
  if (supervisor_.stopping()) return;
  try {
    connect();
  } catch (const Error& error) {
    say(error.what());
    on_lost();
  }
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
    started_ = ever_started_ = true;
    supervisor_.cancel_kill(pid_);
    return true;
  }
  std::map<int, int>& running = orders_.peers.restarts;
  for (const std::string_view event : {kSucceeded, kDied, kRestarted}) {
    if (!line.starts_with(event)) continue;
    const int number = std::atoi(std::string(line.substr(event.size())).c_str());
    if (!running.contains(number)) return true;
    if (event == kRestarted) {
      --running.at(number);
    } else {
      running.erase(number);
      on_end_(number, event == kSucceeded);
    }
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
  const bool unfinished = !orders_.peers.restarts.empty();
  failed_ = ending.status != 0 || unfinished;
  if (supervisor_.stopping()) return;
  if (!started_) {
    say(fmt::format("cannot start peers on {}: {}", orders_.peers.host,
                    reason_.empty() ? explain(ending) : reason_));
    if (!ever_started_) return supervisor_.stop(SIGTERM);
  }
  if (unfinished) on_lost();
}

// It counts as a death of each peer there, and so does each attempt to reach the host that fails.
void RemoteHost::on_lost() {
  PeersPlan& plan = orders_.peers;
  for (const auto& [number, left] : std::exchange(plan.restarts, {})) {
    if (started_)
      say(fmt::format("lost {} with the connection to {}", plan.name_of(number), plan.host));
    if (left > 0) {
      plan.restarts[number] = left - 1;
    } else {
      on_end_(number, false);
    }
  }
  if (plan.restarts.empty()) return;
  const auto pause = backoff_.next();
  say(fmt::format("restarting the peers on {} in {:g} s", plan.host, net::seconds(pause)));
  supervisor_.after(pause, [this] { reconnect(); });
}

}  // namespace libatoll::cli
