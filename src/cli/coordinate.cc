// The other end of launchers::CoordinatorProcess, which holds this one's standard streams.

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <csignal>
#include <future>

#include "atoll/error.h"
#include "cli/hosted_coordinator.h"
#include "cli/options.h"
#include "launchers/shared_folder.h"

namespace libatoll::cli {
namespace {

// A launcher waits for its pipes to close, and signals whole process groups. Peers may need their
// coordinator to act on such a signal, and it ends after them in any case.
void leave_the_launcher() {
  ::closefrom(STDERR_FILENO + 1);
  const pid_t pid = ::fork();
  if (pid < 0) throw Error("cannot start a process: " + net::last_error());
  if (pid > 0) ::_exit(0);
  ::setsid();
  for (const int number : {SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGPIPE})
    ::signal(number, SIG_IGN);
}

}  // namespace

int coordinate(const CoordinateOptions& options) {
  if (options.version != ATOLL_VERSION) {
    throw Error(fmt::format("this program is version {}, and the library {}; install them together",
                            ATOLL_VERSION, options.version));
  }
  leave_the_launcher();
  std::promise<void> idle;
  HostedCoordinator coordinator(options_for_launch(options.coordinator));
  fmt::print("{}\n", coordinator.invite().encode());
  std::fflush(stdout);
  const int nothing = ::open("/dev/null", O_WRONLY | O_CLOEXEC);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(nothing, stream);

  if (std::getchar() == EOF) {
    if (!options.scratch.empty()) launchers::remove_shared_folder(options.scratch);
    return 1;
  }
  coordinator.when_idle([&idle] { idle.set_value(); });
  idle.get_future().wait();
  return 0;
}

}  // namespace libatoll::cli
