#include "cli/supervisor.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/wait.h>

#include <cstring>

namespace libatoll::cli {
namespace {

// From a signal until the children that have not ended by themselves are killed.
constexpr auto kTimeToStop = std::chrono::seconds(5);
// And from then until those that should have passed the kill on are.
constexpr auto kTimeToForward = std::chrono::seconds(2);

Supervisor::Ending describe(const siginfo_t& ended) {
  const int number = ended.si_status;
  if (ended.si_code == CLD_EXITED) return {number, fmt::format("exited with status {}", number)};
  const char* name = ::sigabbrev_np(number);
  return {-1, fmt::format("was killed by SIG{}", name != nullptr ? name : std::to_string(number))};
}

}  // namespace

void say(const std::string& text) { std::fputs(("atoll: " + text + '\n').c_str(), stderr); }

Supervisor::~Supervisor() {
  for (const auto& [pid, task] : tasks_) ::kill(-pid, SIGKILL);
}

void Supervisor::add(pid_t pid, Task task) {
  const std::lock_guard lock(mutex_);
  tasks_.emplace(pid, std::move(task));
}

int Supervisor::run() {
  while (!tasks_.empty()) {
    std::vector<pollfd> watched{{signals_.fd(), POLLIN, 0}};
    std::vector<Relay*> relays{nullptr};
    for (auto& [pid, task] : tasks_) {
      for (Relay* relay : {&task.out, &task.err}) {
        watched.push_back({relay->fd(), POLLIN, 0});
        relays.push_back(relay);
      }
    }
    ::poll(watched.data(), watched.size(), stopping_ ? 100 : 1000);
    for (std::size_t i = 1; i < watched.size(); ++i) {
      if (watched[i].revents != 0) relays[i]->pump();
    }
    if (watched[0].revents != 0) on_signal(signals_.next());
    kill_overdue();
  }
  return stopped_by_;
}

void Supervisor::stop(int number) {
  kill_at_ = std::min(kill_at_, Clock::now() + kTimeToStop);
  signal_all(number);
}

void Supervisor::signal_all(int number) {
  if (number != SIGSTOP && number != SIGCONT) stopping_ = true;
  const std::lock_guard lock(mutex_);
  for (const auto& [pid, task] : tasks_) {
    if (!task.forward || !task.forward(number)) ::kill(-pid, number);
  }
}

void Supervisor::on_signal(int number) {
  if (number == SIGCHLD) return reap();
  if (number == SIGTSTP) {
    // Peers that went on would lose their coordinator.
    signal_all(SIGSTOP);
    ::raise(SIGSTOP);
    return signal_all(SIGCONT);
  }
  if (!stopping_) {
    stopped_by_ = number;
    stop(number == SIGINT ? SIGINT : SIGTERM);
  } else if (number == SIGINT) {
    kill_at_ = Clock::now();
  }
}

void Supervisor::kill_overdue() {
  const Clock::time_point now = Clock::now();
  const bool all = now >= kill_at_;
  if (all) signal_all(SIGKILL);
  for (auto& [pid, task] : tasks_) {
    if (all) task.kill_at = std::min(task.kill_at, now + kTimeToForward);
    if (now >= task.kill_at) ::kill(-pid, SIGKILL);
  }
}

void Supervisor::reap() {
  // Until a child is reaped its id cannot be reused, so its group can be ended safely.
  siginfo_t info{};
  while (::waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0) {
    const siginfo_t ended = std::exchange(info, {});
    const auto found = tasks_.find(ended.si_pid);
    if (found != tasks_.end()) {
      ::kill(-ended.si_pid, SIGKILL);
      found->second.out.drain();
      found->second.err.drain();
      found->second.on_end(describe(ended));
      const std::lock_guard lock(mutex_);
      tasks_.erase(found);
    }
    ::waitpid(ended.si_pid, nullptr, 0);
  }
}

}  // namespace libatoll::cli
