#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "atoll/namespace.h"

namespace libatoll {

/// The base of every error that Atoll raises. A call that is wrong in itself, whatever the other
/// peers do, throws std::invalid_argument instead.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A peer that the call needed died, left or gave up. Group::heal() makes the group usable again.
class PeerLost : public Error {
 public:
  PeerLost(const std::string& message, std::vector<std::string> peers)
      : Error(message), peers_(std::move(peers)) {}

  /// The names of the lost peers.
  const std::vector<std::string>& peers() const { return peers_; }

 private:
  std::vector<std::string> peers_;
};

/// Peers disagree on the operation, shape, dtype, model or settings.
class Mismatch : public Error {
 public:
  using Error::Error;
};

/// The run does not take this peer: its invite, its version or a limit.
class Refused : public Error {
 public:
  using Error::Error;
};

/// A call's timeout has passed; or the coordinator could not be reached, or stopped answering.
class Timeout : public Error {
 public:
  using Error::Error;
};

}  // namespace libatoll
