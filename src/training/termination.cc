#include "training/termination.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>

namespace libatoll::training {
namespace {

// A signal's handler is the process's, so this state must be too.
struct Watch {
  std::atomic<pid_t> owner = 0;
  std::atomic<pid_t> signalled = 0;
  std::mutex mutex;  // Guards the rest.
  int users = 0;
  bool concluding = false;
} sigterm;

void on_sigterm(int number) {
  if (sigterm.owner == ::getpid()) {
    sigterm.signalled = sigterm.owner.load();
  } else {
    std::signal(number, SIG_DFL);
    ::kill(::getpid(), number);
  }
}

void replace_handler(void (*from)(int), void (*to)(int)) {
  struct sigaction action{};
  ::sigaction(SIGTERM, nullptr, &action);
  if (action.sa_handler != from) return;
  action = {};
  action.sa_handler = to;
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

Termination::Termination() {
  const std::lock_guard lock(sigterm.mutex);
  if (sigterm.owner.exchange(::getpid()) != ::getpid()) {
    sigterm.users = 0;
    sigterm.signalled = 0;
  }
  if (sigterm.users++ == 0) replace_handler(SIG_DFL, on_sigterm);
}

Termination::~Termination() {
  const std::lock_guard lock(sigterm.mutex);
  if (--sigterm.users > 0) return;
  replace_handler(on_sigterm, SIG_DFL);
  if (sigterm.concluding) ::kill(::getpid(), SIGTERM);
}

bool Termination::requested() { return sigterm.signalled != 0; }

void Termination::request() { sigterm.signalled = ::getpid(); }

void Termination::conclude() {
  const std::lock_guard lock(sigterm.mutex);
  sigterm.concluding = true;
  if (sigterm.users == 0) ::kill(::getpid(), SIGTERM);
}

}  // namespace libatoll::training
