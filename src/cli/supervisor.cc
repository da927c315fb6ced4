#include "cli/supervisor.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstring>

#include "net/env.h"

namespace libatoll::cli {
namespace {

// From Ctrl-C or a failed start until the children that have not ended by themselves are killed.
constexpr auto kTimeToStop = std::chrono::seconds(5);
// And from then until those that should have passed the kill on are.
constexpr auto kTimeToForward = std::chrono::seconds(2);

Supervisor::Ending describe(const siginfo_t& ended) {
  const int number = ended.si_status;
  if (ended.si_code == CLD_EXITED) return {number, fmt::format("exited with status {}", number)};
  const char* name = ::sigabbrev_np(number);
  return {-1, fmt::format("was killed by SIG{}", name != nullptr ? name : std::to_string(number))};
}

// Its `si_pid` is 0 if no such child has ended.
siginfo_t peek(idtype_t kind, pid_t pid) {
  siginfo_t ended{};
  ::waitid(kind, pid, &ended, WEXITED | WNOHANG | WNOWAIT);
  return ended;
}

}  // namespace

void say(const std::string& text) { std::fputs(("atoll: " + text + '\n').c_str(), stderr); }

Supervisor::Supervisor(double stop_timeout) : stop_timeout_(net::from_seconds(stop_timeout)) {}

Supervisor::~Supervisor() {
  for (const auto& [pid, task] : tasks_) ::kill(-pid, SIGKILL);
}

void Supervisor::add(pid_t pid, Task task) {
  const std::lock_guard lock(mutex_);
  tasks_.emplace(pid, std::move(task));
}

void Supervisor::after(Clock::duration delay, std::function<void()> action) {
  actions_.emplace(Clock::now() + delay, std::move(action));
}

int Supervisor::run() {
  while (!tasks_.empty() || !actions_.empty()) {
    std::vector<pollfd> watched{{signals_.fd(), POLLIN, 0}};
    std::vector<Relay*> relays{nullptr};
    for (auto& [pid, task] : tasks_) {
      for (Relay* relay : {&task.out, &task.err}) {
        watched.push_back({relay->fd(), POLLIN, 0});
        relays.push_back(relay);
      }
    }
    ::poll(watched.data(), watched.size(), milliseconds_to_wait());
    for (std::size_t i = 1; i < watched.size(); ++i) {
      if (watched[i].revents != 0) relays[i]->pump();
    }
    if (watched[0].revents != 0) on_signal(signals_.next());
    if (!wrappers_.empty()) reap();
    kill_overdue();
    run_due_actions();
  }
  return stopped_by_;
}

int Supervisor::milliseconds_to_wait() const {
  if (stopping_) return 100;
  Clock::duration time = std::chrono::seconds(1);
  if (!actions_.empty()) time = std::clamp(actions_.begin()->first - Clock::now(), {}, time);
  return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(time).count());
}

void Supervisor::run_due_actions() {
  while (!actions_.empty() && (stopping_ || actions_.begin()->first <= Clock::now()))
    actions_.extract(actions_.begin()).mapped()();
}

void Supervisor::stop(int number) {
  kill_at_ = std::min(kill_at_, Clock::now() + kTimeToStop);
  signal_all(number);
}

void Supervisor::signal_all(int number) {
  if (number != SIGSTOP && number != SIGCONT) stopping_ = true;
  const std::lock_guard lock(mutex_);
  for (const auto& [pid, task] : tasks_) {
    if (task.forward && task.forward(number)) continue;
    // A peer needs its data loader's workers to finish its step, and fails if they die.
    ::kill(number == SIGTERM && !task.forward ? pid : -pid, number);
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
    if (number == SIGINT) return stop(SIGINT);
    kill_at_ = Clock::now() + stop_timeout_;
    signal_all(SIGTERM);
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

// A shell script dies of SIGTERM and does not pass it on. What it ran then gets the signal, and has
// ended when nothing holds its output open.
bool Supervisor::is_over(pid_t pid, const Task& task, const siginfo_t& ended) {
  if (!stopping_ || ended.si_code != CLD_KILLED || ended.si_status != SIGTERM) return true;
  if (wrappers_.insert(pid).second) ::kill(-pid, SIGTERM);
  return (task.out.fd() < 0 && task.err.fd() < 0) || Clock::now() >= task.kill_at;
}

void Supervisor::reap() {
  for (auto next = tasks_.begin(); next != tasks_.end();) {
    auto& [pid, task] = *next++;
    // Until a child is reaped its id cannot be reused, so its group can be ended safely.
    const siginfo_t ended = peek(P_PID, pid);
    if (ended.si_pid == 0 || !is_over(pid, task, ended)) continue;
    ::kill(-pid, SIGKILL);
    task.out.drain();
    task.err.drain();
    task.on_end(describe(ended));
    const std::lock_guard lock(mutex_);
    tasks_.erase(ended.si_pid);
    wrappers_.erase(ended.si_pid);
    ::waitpid(ended.si_pid, nullptr, 0);
  }
  // The first process of a container inherits orphans.
  for (pid_t pid = 0; (pid = peek(P_ALL, 0).si_pid) != 0 && !tasks_.contains(pid);)
    ::waitpid(pid, nullptr, 0);
}

}  // namespace libatoll::cli
