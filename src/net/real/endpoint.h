#pragma once

#include <sys/socket.h>

#include <string>
#include <vector>

#include "net/address.h"
#include "net/real/fd.h"

namespace libatoll::net {

/// A socket address.
struct Endpoint {
  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);

  /// Blocks if the host is a name. Throws Error.
  static Endpoint of(const Address& address);
  static Endpoint bound_to(int fd);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  Address address() const;
  /// A non-blocking TCP socket of this family; empty on failure.
  Fd open_socket() const;
};

/// A socket that is bound and does not listen yet: callers are refused, and the system gives the
/// port to nobody else. No host means all of this machine's. Throws Error.
Fd bind_socket(const Address& address);

/// Sends small frames at once, in place of waiting for more to go with them.
void disable_nagle(int fd);

/// Whether this machine has the numeric address.
bool is_own(const Address& address);

/// The addresses of this machine's interfaces that others could reach: first those with a default
/// route, and IPv4 loopback last.
std::vector<std::string> interface_hosts(bool with_ipv6);

}  // namespace libatoll::net
