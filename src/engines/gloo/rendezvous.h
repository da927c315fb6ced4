#pragma once

#include <map>
#include <mutex>

#include "engines/gloo/module.h"

namespace libatoll::engines::gloo {

/// Makes Gloo connections with peers, by trading addresses with them over another engine's links.
/// Safe on any thread.
class Rendezvous {
 public:
  /// Gloo listens on `host`, or if that is empty on the interface that leads to each peer.
  Rendezvous(const Module& module, Engine& side, std::string host, std::string own_host_id)
      : module_(module),
        side_(side),
        host_(std::move(host)),
        own_host_id_(std::move(own_host_id)) {}

  void set_patience(net::Duration patience) { patience_ = patience; }
  void add(const coordinator::Member& member);
  void remove(coordinator::PeerId peer);

  /// The connection with that number, or null until the peer has asked for it too. Number 0 is
  /// given only once. Any other is kept, until a higher one is asked for. Throws if Gloo cannot
  /// listen.
  std::shared_ptr<Connection> meet(coordinator::PeerId peer, std::uint64_t number);
  /// Closes the one that is kept.
  void drop(coordinator::PeerId peer);

 private:
  struct Meeting {
    std::shared_ptr<Connection> connection;
    bool told = false;
    bool heard = false;
  };
  struct Peer {
    coordinator::Contact contact;
    std::map<std::uint64_t, Meeting> meetings;
    std::map<std::uint64_t, std::string> addresses;  // That it has sent, by number.
  };

  std::shared_ptr<Connection> listen_for(const coordinator::Contact& contact);

  const Module& module_;
  Engine& side_;
  const std::string host_;
  const std::string own_host_id_;
  net::Duration patience_{};

  std::mutex mutex_;  // Guards the rest, and the links of the side.
  std::map<std::string, std::unique_ptr<Device>> devices_;
  std::map<coordinator::PeerId, Peer> peers_;
};

}  // namespace libatoll::engines::gloo
