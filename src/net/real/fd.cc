#include "net/real/fd.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <set>
#include <system_error>

namespace libatoll::net {
namespace {

// A fork copies the whole process, so this has to be known process-wide.
struct Registry {
  std::mutex mutex;
  std::set<int> open;
  unsigned depth = 0;
};

Registry& registry();

// The numbers stay taken, so that nothing the child opens is later closed in their name.
void detach_in_child() {
  Registry& all = registry();
  const int nothing = ::open("/dev/null", O_RDWR | O_CLOEXEC);
  for (const int number : all.open) ::dup3(nothing, number, O_CLOEXEC);
  ::close(nothing);
  ++all.depth;
  all.mutex.unlock();
}

Registry& registry() {
  static Registry* const instance = [] {
    ::pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                     detach_in_child);
    return new Registry;
  }();
  return *instance;
}

}  // namespace

Fd::Fd(const std::function<int()>& open) {
  const std::lock_guard lock(registry().mutex);
  number_ = open();
  if (number_ >= 0) registry().open.insert(number_);
}

Fd::~Fd() {
  if (number_ < 0) return;
  const std::lock_guard lock(registry().mutex);
  registry().open.erase(number_);
  ::close(number_);
}

bool same_user(const Fd& socket) {
  ucred other{};
  socklen_t length = sizeof(other);
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &other, &length) == 0 &&
         other.uid == ::geteuid();
}

unsigned fork_depth() { return registry().depth; }

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace libatoll::net
