#include "net/real/endpoint.h"

#include <fmt/core.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <array>
#include <cstring>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>

#include "atoll/error.h"

namespace libatoll::net {
namespace {

// Hosts that run containers can have hundreds of interfaces, and an invite lists them all.
constexpr std::size_t kMostHosts = 16;

Endpoint copy_of(const sockaddr* address) {
  Endpoint endpoint;
  endpoint.length = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::memcpy(&endpoint.storage, address, endpoint.length);
  return endpoint;
}

// The kernel's two tables have a route on each line, with its mask or prefix length in hexadecimal.
std::set<std::string> interfaces_with_default_route() {
  struct Table {
    const char* path;
    std::size_t interface;
    std::size_t prefix;
  };
  std::set<std::string> names;
  for (const Table table : {Table{"/proc/thread-self/net/route", 0, 7},
                            Table{"/proc/thread-self/net/ipv6_route", 9, 1}}) {
    std::ifstream file(table.path);
    for (std::string line; std::getline(file, line);) {
      std::istringstream words(line);
      const std::vector<std::string> row(std::istream_iterator<std::string>(words), {});
      if (row.size() >= 10 && row[table.prefix].find_first_not_of('0') == std::string::npos) {
        names.insert(row[table.interface]);
      }
    }
  }
  return names;
}

}  // namespace

Endpoint Endpoint::of(const Address& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error =
      ::getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  if (error != 0) {
    throw Error(fmt::format("cannot resolve {}: {}", address.host, ::gai_strerror(error)));
  }
  const Endpoint endpoint = copy_of(found->ai_addr);
  ::freeaddrinfo(found);
  return endpoint;
}

Endpoint Endpoint::bound_to(int fd) {
  Endpoint endpoint;
  ::getsockname(fd, reinterpret_cast<sockaddr*>(&endpoint.storage), &endpoint.length);
  return endpoint;
}

Address Endpoint::address() const {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{'0'};
  ::getnameinfo(get(), length, host.data(), host.size(), port.data(), port.size(),
                NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), static_cast<std::uint16_t>(std::stoi(port.data()))};
}

Fd Endpoint::open_socket() const {
  return Fd([this] {
    return ::socket(storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  });
}

Fd bind_socket(const Address& address) {
  Endpoint endpoint = Endpoint::of({address.host.empty() ? "::" : address.host, address.port});
  Fd fd = endpoint.open_socket();
  if (!fd && address.host.empty()) {  // This machine has no IPv6.
    endpoint = Endpoint::of({"0.0.0.0", address.port});
    fd = endpoint.open_socket();
  }
  const int on = 1;
  const int off = 0;
  if (fd) {
    ::setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    ::setsockopt(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
  }
  if (!fd || ::bind(fd.get(), endpoint.get(), endpoint.length) != 0) {
    const std::string reason = last_error();
    throw Error(fmt::format("cannot listen on {}: {}", address.to_string(), reason));
  }
  return fd;
}

void disable_nagle(int fd) {
  const int on = 1;
  ::setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

bool is_own(const Address& address) {
  const Endpoint endpoint = Endpoint::of({address.host, 0});
  const Fd probe = endpoint.open_socket();
  return probe && ::bind(probe.get(), endpoint.get(), endpoint.length) == 0;
}

std::vector<std::string> interface_hosts(bool with_ipv6) {
  const std::set<std::string> main_interfaces = interfaces_with_default_route();
  std::vector<std::string> hosts;
  std::vector<std::string> others;
  ifaddrs* all = nullptr;
  if (::getifaddrs(&all) != 0) throw Error("cannot list the network interfaces: " + last_error());
  for (const ifaddrs* one = all; one != nullptr; one = one->ifa_next) {
    if (one->ifa_addr == nullptr || (one->ifa_flags & IFF_UP) == 0) continue;
    const int family = one->ifa_addr->sa_family;
    if (family != AF_INET && (family != AF_INET6 || !with_ipv6)) continue;
    const Address address = copy_of(one->ifa_addr).address();
    if (address.is_loopback() || address.host.starts_with("fe80:")) continue;
    (main_interfaces.contains(one->ifa_name) ? hosts : others).push_back(address.host);
  }
  ::freeifaddrs(all);
  hosts.insert(hosts.end(), others.begin(), others.end());
  hosts.resize(std::min(hosts.size(), kMostHosts));
  hosts.emplace_back("127.0.0.1");
  return hosts;
}

}  // namespace libatoll::net
