#include "engines/gloo/route.h"

#include <arpa/inet.h>
#include <ifaddrs.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "atoll/error.h"
#include "base/log.h"
#include "net/real/endpoint.h"

namespace libatoll::engines::gloo {
namespace {

std::string address_of_interface(const std::string& name) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw Error("cannot list the interfaces: " + net::last_error());
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* one = first; one != nullptr; one = one->ifa_next) {
      if (one->ifa_name != name || one->ifa_addr == nullptr || one->ifa_addr->sa_family != family)
        continue;
      net::Endpoint found;
      found.length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
      std::memcpy(&found.storage, one->ifa_addr, found.length);
      return found.address().host;
    }
  }
  throw Error("GLOO_SOCKET_IFNAME names no interface that has an address: " + log::printable(name));
}

// Connecting a datagram socket sends nothing, and picks the route.
std::string source_for(const net::Address& address) {
  const net::Endpoint target = net::Endpoint::of(address);
  const net::Fd probe(
      [&] { return ::socket(target.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0); });
  if (!probe || ::connect(probe.get(), target.get(), target.length) != 0) return {};
  return net::Endpoint::bound_to(probe.get()).address().host;
}

}  // namespace

std::string address_towards(const coordinator::Contact& peer) {
  const char* named = std::getenv("GLOO_SOCKET_IFNAME");
  if (named != nullptr && *named != '\0') {
    const std::string names = named;  // PyTorch takes a list.
    return address_of_interface(names.substr(0, names.find(',')));
  }
  // Both ends must choose one family. An address that both hosts have, such as that of a container
  // bridge, leads nowhere.
  std::vector<net::Address> addresses;
  for (const bool ipv6 : {false, true}) {
    for (const std::string& text : peer.addresses) {
      const net::Address address = net::Address::parse(text, "its address");
      if ((address.host.find(':') != std::string::npos) == ipv6) addresses.push_back(address);
    }
  }
  for (const net::Address& address : addresses) {
    const std::string source = address.is_loopback() ? "" : source_for(address);
    if (!source.empty() && source != address.host) return source;
  }
  throw Error("no interface leads to it; set GLOO_SOCKET_IFNAME");
}

}  // namespace libatoll::engines::gloo
