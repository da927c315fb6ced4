#pragma once

#include <deque>
#include <set>
#include <string>

#include "net/relay.h"

namespace libatoll::coordinator {

/// The relay beside the coordinator. It serves a peer whose invite was accepted, for as long as
/// that peer or the one it asks for is connected: one that has left may still owe its last frames.
class Relay {
 public:
  explicit Relay(net::Env& env);

  /// Once for each control connection, with the fingerprint of its certificate.
  void admit(const std::string& fingerprint) { present_.insert(fingerprint); }
  /// A guest gets a tunnel only to an owner.
  void admit_guest(const std::string& fingerprint) { guests_.insert(fingerprint); }
  void dismiss(const std::string& fingerprint);

  void serve(std::shared_ptr<net::Channel> channel, const net::Frame& request,
             net::Duration silence) {
    relay_.serve(std::move(channel), request, silence);
  }

 private:
  bool serves(const std::string& from, const std::string& to) const;

  std::multiset<std::string> present_;
  std::multiset<std::string> guests_;
  std::deque<std::string> departed_;  // Oldest first.
  net::Relay relay_;
};

}  // namespace libatoll::coordinator
