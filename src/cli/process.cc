#include "cli/process.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <optional>

#include "atoll/error.h"

namespace libatoll::cli {
namespace {

std::vector<char*> pointers_to(const std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  pointers.reserve(texts.size() + 1);
  for (const std::string& text : texts) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> environment_with(const std::map<std::string, std::string>& changes) {
  std::vector<std::string> all;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!changes.contains(text.substr(0, text.find('=')))) all.push_back(text);
  }
  for (const auto& [name, value] : changes) all.push_back(fmt::format("{}={}", name, value));
  return all;
}

// One end is for a child, so it cannot be an Fd. The child writes to a pipe, and reads a socket.
struct Pipe {
  explicit Pipe(bool socket = false)
      : ours([&] {
          std::array<int, 2> ends{-1, -1};
          if ((socket ? ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data())
                      : ::pipe2(ends.data(), O_CLOEXEC)) == 0) {
            theirs = ends[1];
          }
          return ends[0];
        }) {
    if (!ours) throw Error("cannot make a pipe: " + net::last_error());
  }
  ~Pipe() { close_theirs(); }
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  void close_theirs() {
    if (theirs >= 0) ::close(std::exchange(theirs, -1));
  }

  int theirs = -1;
  net::Fd ours;
};

}  // namespace

std::string own_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

std::string find_python() {
  std::error_code error;
  const auto folder = std::filesystem::read_symlink("/proc/self/exe", error).parent_path();
  const auto beside = folder / "python3";
  return !error && ::access(beside.c_str(), X_OK) == 0 ? beside.string() : "python3";
}

void replace_process(const std::vector<std::string>& command) {
  ::execvp(command[0].c_str(), pointers_to(command).data());
  throw Error(fmt::format("cannot run {}: {}", command[0], net::last_error()));
}

Signals::Signals(std::initializer_list<int> numbers) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : numbers) {
    // One that nohup told this process to ignore stays ignored.
    struct sigaction action{};
    ::sigaction(number, nullptr, &action);
    if (number != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&set, number);
  }
  ::sigprocmask(SIG_BLOCK, &set, nullptr);
  fd_ = net::Fd([&] { return ::signalfd(-1, &set, SFD_CLOEXEC); });
  if (!fd_) throw Error("cannot watch for signals: " + net::last_error());
}

bool Signals::pending(std::chrono::milliseconds time) const {
  pollfd watched{fd_.get(), POLLIN, 0};
  return ::poll(&watched, 1, static_cast<int>(time.count())) > 0;
}

int Signals::next() const {
  signalfd_siginfo info{};
  while (::read(fd_.get(), &info, sizeof(info)) < 0 && errno == EINTR) {
  }
  return static_cast<int>(info.ssi_signo);
}

Child Child::start(const std::vector<std::string>& command,
                   const std::map<std::string, std::string>& environment, Input input) {
  const std::vector<std::string> variables = environment_with(environment);
  const std::vector<char*> argv = pointers_to(command);
  const std::vector<char*> envp = pointers_to(variables);
  Pipe out;
  Pipe err;
  Pipe failure;
  std::optional<Pipe> in;
  if (input == Input::socket) in.emplace(true);
  const pid_t parent = ::getpid();

  const pid_t pid = ::fork();
  if (pid < 0) throw Error("cannot start a process: " + net::last_error());
  if (pid == 0) {
    in ? ::setsid() : ::setpgid(0, 0);
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(1);
    ::dup2(in ? in->theirs : ::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    ::dup2(out.theirs, STDOUT_FILENO);
    ::dup2(err.theirs, STDERR_FILENO);
    ::signal(SIGINT, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    ::sigprocmask(SIG_SETMASK, &none, nullptr);
    ::execvpe(argv[0], argv.data(), envp.data());
    const int reason = errno;
    ::_exit(::write(failure.theirs, &reason, sizeof(reason)) < 0 ? 126 : 127);
  }

  failure.close_theirs();
  int reason = 0;
  if (::read(failure.ours.get(), &reason, sizeof(reason)) > 0) {
    ::waitpid(pid, nullptr, 0);
    throw Error(
        fmt::format("cannot run {}: {}", command[0], std::generic_category().message(reason)));
  }
  ::fcntl(out.ours.get(), F_SETFL, O_NONBLOCK);
  ::fcntl(err.ours.get(), F_SETFL, O_NONBLOCK);
  return {pid, std::move(out.ours), std::move(err.ours), in ? std::move(in->ours) : net::Fd{}};
}

}  // namespace libatoll::cli
