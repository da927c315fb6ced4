#include "launchers/host_socket.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <numeric>

#include "atoll/error.h"
#include "base/hash.h"
#include "coordinator/invite.h"
#include "net/real/fd.h"

namespace libatoll::launchers {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

struct Name {
  Name(const Job& job, const std::string& name) {
    fmt::format_to(address.sun_path + 1, "atoll-{}-{}-{:x}", job.launcher, ::geteuid(),
                   hash(std::as_bytes(std::span{name})));
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX};
};

net::Fd open_socket() {
  net::Fd fd([] { return ::socket(AF_UNIX, SOCK_SEQPACKET | kFlags, 0); });
  if (!fd) throw Error("cannot make a socket: " + net::last_error());
  return fd;
}

void give(const Job& job, const Name& name, const std::string& text, Wait& wait) {
  const net::Fd listener = open_socket();
  if (::bind(listener.get(), name.get(), sizeof(sockaddr_un)) != 0 ||
      ::listen(listener.get(), SOMAXCONN) != 0) {
    throw Error(fmt::format("cannot be rank 0 of this job ({}). Is another process that already?",
                            net::last_error()));
  }
  std::vector<int> absent(job.size - 1);
  std::iota(absent.begin(), absent.end(), 1);
  while (!absent.empty()) {
    const std::string awaited = describe_absent(absent);
    wait.check(awaited);
    wait.until_ready(listener.get(), POLLIN, awaited);
    const net::Fd caller([&] { return ::accept4(listener.get(), nullptr, nullptr, kFlags); });
    if (!caller || !same_user(caller)) continue;
    wait.until_ready(caller.get(), POLLIN, awaited);
    int rank = 0;
    // One that calls again is early for the next broadcast.
    if (::recv(caller.get(), &rank, sizeof(rank), 0) > 0 && std::erase(absent, rank) > 0)
      ::send(caller.get(), text.data(), text.size(), MSG_NOSIGNAL);
  }
}

std::string take(const Job& job, const Name& name, Wait& wait) {
  for (const std::string awaited = describe_absent({0});; wait.pause(awaited)) {
    const net::Fd fd = open_socket();
    if (::connect(fd.get(), name.get(), sizeof(sockaddr_un)) != 0) continue;
    if (!same_user(fd)) throw Error("a process of another user claims to be rank 0 of this job");
    ::send(fd.get(), &job.rank, sizeof(job.rank), MSG_NOSIGNAL);
    wait.until_ready(fd.get(), POLLIN, awaited);
    std::string text(coordinator::kMaxInviteBytes, '\0');
    const ssize_t bytes = ::recv(fd.get(), text.data(), text.size(), 0);
    if (bytes > 0) return text.substr(0, bytes);
  }
}

}  // namespace

Job::Broadcast broadcast_on_host(const std::string& name) {
  return [name](const Job& job, const std::string& text, Wait& wait) {
    if (job.rank != 0) return take(job, {job, name}, wait);
    give(job, {job, name}, text, wait);
    return text;
  };
}

}  // namespace libatoll::launchers
