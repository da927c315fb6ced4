#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

namespace libatoll::launchers {

/// The time that a process has to meet the others of its job. Each call that waits runs
/// `check_interrupt`, logs a long wait, and throws Timeout once the time is up.
class Wait {
 public:
  Wait(std::chrono::duration<double> limit, std::function<void()> check_interrupt)
      : limit_(limit), check_interrupt_(std::move(check_interrupt)) {}

  /// Does not block. `awaited` ends the sentence "waited for".
  void check(const std::string& awaited);
  /// Sleeps for a moment, which grows with the wait.
  void pause(const std::string& awaited);
  /// Returns once poll() gives one of `events`, or an error, for the descriptor.
  void until_ready(int fd, short events, const std::string& awaited);

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
  std::chrono::duration<double> limit_;
  std::chrono::duration<double> complaint_ = std::chrono::seconds(30);
  std::function<void()> check_interrupt_;
};

/// As in "ranks 1, 4 to call connect()".
std::string describe_absent(const std::vector<int>& ranks);

}  // namespace libatoll::launchers
