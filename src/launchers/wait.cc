#include "launchers/wait.h"

#include <fmt/format.h>
#include <poll.h>

#include <algorithm>
#include <span>
#include <thread>

#include "atoll/error.h"
#include "base/log.h"

namespace libatoll::launchers {

using namespace std::chrono_literals;

void Wait::check(const std::string& awaited) {
  if (check_interrupt_) check_interrupt_();
  const std::chrono::duration<double> waited = Clock::now() - start_;
  if (waited >= limit_) {
    throw Timeout(fmt::format("waited {:g} s for {}. If that takes longer, raise the timeout",
                              limit_.count(), awaited));
  }
  if (waited >= complaint_) {
    log::warning("this peer has waited {:.0f} s for {}", waited.count(), awaited);
    complaint_ *= 2;
  }
}

void Wait::pause(const std::string& awaited) {
  check(awaited);
  std::this_thread::sleep_for(
      std::clamp<Clock::duration>((Clock::now() - start_) / 16, 2ms, 100ms));
}

void Wait::until_ready(int fd, short events, const std::string& awaited) {
  pollfd watched{fd, events, 0};
  while (::poll(&watched, 1, 100) <= 0) check(awaited);
}

std::string describe_absent(const std::vector<int>& ranks) {
  const auto shown = std::span{ranks}.first(std::min<std::size_t>(ranks.size(), 8));
  return fmt::format("rank{} {}{} to call connect()", ranks.size() > 1 ? "s" : "",
                     fmt::join(shown, ", "), shown.size() < ranks.size() ? " and others" : "");
}

}  // namespace libatoll::launchers
