#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace libatoll::net {

struct Address {
  std::string host;  ///< A name or a numeric address. To a listener, empty means every interface.
  std::uint16_t port = 0;

  /// Reads HOST:PORT or [IPV6]:PORT. Throws std::invalid_argument, naming `source`.
  static Address parse(std::string_view text, std::string_view source);

  std::string to_string() const;
  bool is_loopback() const;
  bool is_wildcard() const { return host.empty() || host == "0.0.0.0" || host == "::"; }

  bool operator==(const Address&) const = default;
};

}  // namespace libatoll::net
