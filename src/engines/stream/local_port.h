#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>

#include "engines/stream/memory_link.h"
#include "net/real/real_env.h"

namespace libatoll::engines {

/// Makes shared-memory links with peers that an abstract Unix socket reaches: those on this
/// machine, in this network namespace. Both ends must run as one user, and the caller shows a token
/// that only the coordinator's roster gives. The socket stays open, to tell when the other end is
/// gone.
///
/// It belongs to the loop.
class LocalPort {
 public:
  struct Handlers {
    std::function<void(coordinator::PeerId, std::shared_ptr<Link>)> linked;
    std::function<void(coordinator::PeerId, const std::string& reason)> closed;
  };

  /// Each note carries one descriptor. The caller sends the link's memory and then its bell, and
  /// gets the other's bell back.
  struct Note {
    coordinator::PeerId from = 0;
    std::array<char, 32> token{};
  };

  explicit LocalPort(net::RealEnv& env);

  void set_handlers(Handlers handlers) { handlers_ = std::move(handlers); }
  void describe(coordinator::Contact& contact) const;

  /// False if the peer cannot be reached this way. `neighbors` counts the peers on this host.
  bool dial(coordinator::PeerId self, const coordinator::Member& peer, std::size_t neighbors);

 private:
  struct Call {
    std::unique_ptr<net::Socket> socket;
    coordinator::PeerId peer = 0;               // Not known to the called end at first.
    std::unique_ptr<net::SharedMemory> memory;  // Until the link is made.
    std::shared_ptr<MemoryLink> link;
    bool caller = false;
  };

  Call& add(net::Fd fd);
  void on_readable(int fd);
  void take(Call& call, const Note& note, net::Fd received);

  net::RealEnv& env_;
  std::string name_;
  std::string token_;
  Handlers handlers_;
  std::map<int, Call> calls_;
  net::Acceptor acceptor_;
};

}  // namespace libatoll::engines
