#include "engines/stream/local_port.h"

#include <openssl/crypto.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "atoll/error.h"

namespace libatoll::engines {
namespace {

using Note = LocalPort::Note;

struct Parcel {
  explicit Parcel(Note& note) : io{&note, sizeof(note)} {}

  iovec io;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &io,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
};

void send_fd(int socket, Note note, int fd) {
  Parcel parcel(note);
  cmsghdr* header = CMSG_FIRSTHDR(&parcel.message);
  header->cmsg_len = CMSG_LEN(sizeof(fd));
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &fd, sizeof(fd));
  if (::sendmsg(socket, &parcel.message, MSG_NOSIGNAL) < 0) throw Error(net::last_error());
}

// Empty if nothing has arrived yet.
net::Fd receive_fd(int socket, Note& note) {
  Parcel parcel(note);
  bool later = false;
  net::Fd received([&] {
    const ssize_t bytes = ::recvmsg(socket, &parcel.message, MSG_CMSG_CLOEXEC);
    later = bytes < 0 && errno == EAGAIN;
    const cmsghdr* header = bytes > 0 ? CMSG_FIRSTHDR(&parcel.message) : nullptr;
    int fd = -1;
    if (header != nullptr && header->cmsg_type == SCM_RIGHTS) {
      std::memcpy(&fd, CMSG_DATA(header), sizeof(fd));
    }
    return fd;
  });
  if (!received && !later) throw Error("its connection closed");
  return received;
}

net::Fd open_socket() {
  return net::Fd(
      [] { return ::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

// Calls bind or connect.
bool attach(int (*call)(int, const sockaddr*, socklen_t), const net::Fd& fd,
            const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return fd && call(fd.get(), reinterpret_cast<const sockaddr*>(&address),
                    offsetof(sockaddr_un, sun_path) + 1 + length) == 0;
}

net::Fd listen_on(const std::string& name) {
  net::Fd fd = open_socket();
  if (!attach(::bind, fd, name) || ::listen(fd.get(), SOMAXCONN) != 0) {
    throw Error("cannot open a Unix socket: " + net::last_error());
  }
  return fd;
}

}  // namespace

LocalPort::LocalPort(net::RealEnv& env)
    : env_(env),
      name_("atoll-" + env.random_hex(12)),
      token_(env.random_hex(sizeof(Note::token) / 2)),
      acceptor_(env.loop(), listen_on(name_), [this](net::Fd fd) {
        if (same_user(fd)) add(std::move(fd));
      }) {}

void LocalPort::describe(coordinator::Contact& contact) const {
  contact.local_socket = name_;
  contact.local_token = token_;
}

bool LocalPort::dial(coordinator::PeerId self, const coordinator::Member& peer,
                     std::size_t neighbors) {
  net::Fd fd = open_socket();
  if (!attach(::connect, fd, peer.contact.local_socket) || !same_user(fd)) return false;
  Note note{.from = self};
  peer.contact.local_token.copy(note.token.data(), note.token.size());
  try {
    auto memory = std::make_unique<net::SharedMemory>(MemoryLink::bytes_for(neighbors));
    send_fd(fd.get(), note, memory->fd());
    send_fd(fd.get(), note, env_.bell().fd());
    Call& call = add(std::move(fd));
    call.peer = peer.id;
    call.memory = std::move(memory);
    call.caller = true;
    return true;
  } catch (const Error&) {
    return false;
  }
}

LocalPort::Call& LocalPort::add(net::Fd fd) {
  const int number = fd.get();
  Call& call = calls_[number];
  call.socket = std::make_unique<net::Socket>(env_.loop(), std::move(fd));
  call.socket->watch([this, number] { on_readable(number); });
  call.socket->await_readable();
  return call;
}

void LocalPort::on_readable(int fd) {
  Call& call = calls_.at(fd);
  try {
    Note note;
    while (net::Fd received = receive_fd(fd, note)) take(call, note, std::move(received));
    call.socket->await_readable();
  } catch (const Error& error) {
    const Call ended = std::move(calls_.extract(fd).mapped());
    if (ended.link) ended.link->mark_closed();
    if (ended.peer != 0) handlers_.closed(ended.peer, error.what());
    env_.bell().ring();
  }
}

void LocalPort::take(Call& call, const Note& note, net::Fd received) {
  if (call.link) throw Error("it broke the protocol");
  if (!call.memory) {
    if (CRYPTO_memcmp(note.token.data(), token_.data(), note.token.size()) != 0) {
      throw Error("it showed a wrong token");
    }
    call.peer = note.from;
    call.memory = std::make_unique<net::SharedMemory>(std::move(received));
    return;
  }
  if (!call.caller) send_fd(call.socket->fd(), {}, env_.bell().fd());
  call.link =
      std::make_shared<MemoryLink>(std::move(call.memory), std::move(received), call.caller);
  handlers_.linked(call.peer, call.link);
}

}  // namespace libatoll::engines
