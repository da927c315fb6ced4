#include "launchers/coordinator_process.h"

#include <fmt/core.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <memory>

#include "atoll/error.h"
#include "base/log.h"
#include "launchers/program.h"

namespace libatoll::launchers {
namespace {

constexpr int kMillisecondsToEnd = 2000;

// With `line` as all three standard streams. Unlike fork, this copies none of a large process.
pid_t spawn(std::vector<std::string> command, int line) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (const int stream : {0, 1, 2}) ::posix_spawn_file_actions_adddup2(&actions, line, stream);
  pid_t pid = 0;
  const int error = ::posix_spawn(&pid, argv[0], &actions, nullptr, argv.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw Error(
        fmt::format("cannot run {}: {}", command[0], std::generic_category().message(error)));
  }
  return pid;
}

// The coordinator writes nothing after the invite, so only its end makes the line readable.
void await_end(const net::Fd& line, int milliseconds) {
  pollfd watched{line.get(), POLLIN, 0};
  while (::poll(&watched, 1, milliseconds) < 0 && errno == EINTR) {
  }
}

}  // namespace

CoordinatorProcess::CoordinatorProcess(const std::vector<std::string>& arguments, Wait& wait) {
  std::vector<std::string> command{find_atoll_program(), "coordinate", "--for", ATOLL_VERSION};
  command.insert(command.end(), arguments.begin(), arguments.end());
  std::array<int, 2> ends{-1, -1};
  line_ = net::Fd([&] {
    ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
    return ends[0];
  });
  if (!line_) throw Error("cannot make a socket: " + net::last_error());
  const pid_t pid = spawn(command, net::Fd([&] { return ends[1]; }).get());
  // The program forks at once, so that it is no child of this process.
  while (::waitpid(pid, nullptr, 0) < 0 && errno == EINTR) {
  }

  std::string said;
  const auto has_invite = [&] {
    const std::string_view lines = std::string_view(said).substr(0, said.size() - 1);
    invite_ = lines.substr(lines.rfind('\n') + 1);
    return said.ends_with('\n') && invite_.starts_with("atoll1-");
  };
  while (!has_invite()) {
    wait.until_ready(line_.get(), POLLIN, "the coordinator to start");
    std::array<char, 4096> block{};
    const ssize_t bytes = ::read(line_.get(), block.data(), block.size());
    if (bytes <= 0) {
      said.erase(said.find_last_not_of('\n') + 1);
      throw Error(fmt::format("cannot start a coordinator with {}: {}", command[0],
                              said.empty() ? "it ended" : log::printable(said)));
    }
    said.append(block.data(), bytes);
  }
}

CoordinatorProcess::~CoordinatorProcess() {
  if (released_) return;
  ::shutdown(line_.get(), SHUT_WR);
  await_end(line_, kMillisecondsToEnd);
}

void CoordinatorProcess::release() {
  released_ = true;
  ::send(line_.get(), "\n", 1, MSG_NOSIGNAL);
}

void CoordinatorProcess::outlive() {
  ::on_exit(
      [](int status, void* held) {
        const std::unique_ptr<net::Fd> line(static_cast<net::Fd*>(held));
        if (status == 0) await_end(*line, -1);
      },
      new net::Fd(std::move(line_)));
}

}  // namespace libatoll::launchers
