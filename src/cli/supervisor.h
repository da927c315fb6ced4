#pragma once

#include <atomic>
#include <chrono>
#include <csignal>
#include <functional>
#include <map>
#include <mutex>
#include <set>

#include "cli/process.h"
#include "cli/relay.h"

namespace libatoll::cli {

/// Writes a line of the program's own to standard error. It does not throw if the reader has gone.
void say(const std::string& text);

/// Watches child processes until all have ended: copies their output, and passes signals on. It
/// kills those that are left when it is destroyed. Make it before any thread.
class Supervisor {
 public:
  using Clock = std::chrono::steady_clock;

  struct Ending {
    int status = 0;    ///< -1 if a signal ended it.
    std::string text;  ///< As in "exited with status 3".
  };
  struct Task {
    Relay out;
    Relay err;
    /// Runs after the last of its output.
    std::function<void(const Ending&)> on_end;
    /// Optional: takes a signal in place of the process, and says whether it did.
    std::function<bool(int)> forward;
    Clock::time_point kill_at = Clock::time_point::max();
  };

  /// After SIGTERM, the children have `stop_timeout` seconds to end.
  explicit Supervisor(double stop_timeout);
  ~Supervisor();

  void add(pid_t pid, Task task);
  /// run() waits for this too. Once the children are told to end, it runs at once.
  void after(Clock::duration delay, std::function<void()> action);
  void cancel_kill(pid_t pid) { tasks_.at(pid).kill_at = Clock::time_point::max(); }
  /// Gives the signal that stopped this process, or 0.
  int run();

  /// Asks all to end, and soon kills those that do not.
  void stop(int number);
  /// These two are safe on any thread.
  void signal_all(int number);
  /// Whether the children have been told to end.
  bool stopping() const { return stopping_; }

 private:
  void on_signal(int number);
  void reap();
  bool is_over(pid_t pid, const Task& task, const siginfo_t& ended);
  void kill_overdue();
  void run_due_actions();
  int milliseconds_to_wait() const;

  Signals signals_{SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGTSTP};
  std::mutex mutex_;  // Other threads read `tasks_` with it, and this one changes it with it.
  std::map<pid_t, Task> tasks_;
  std::multimap<Clock::time_point, std::function<void()>> actions_;
  std::set<pid_t> wrappers_;  // Those that SIGTERM has ended, and whose children may still run.
  Clock::duration stop_timeout_;
  std::atomic<bool> stopping_ = false;
  int stopped_by_ = 0;
  Clock::time_point kill_at_ = Clock::time_point::max();
};

}  // namespace libatoll::cli
