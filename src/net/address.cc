#include "net/address.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <stdexcept>

namespace libatoll::net {

Address Address::parse(std::string_view text, std::string_view source) {
  const auto invalid = [&] {
    return std::invalid_argument(fmt::format(
        "{} is {:?}; write HOST:PORT, or [IPV6]:PORT, with a port from 0 to 65535", source, text));
  };
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) throw invalid();

  Address address;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data() + colon + 1, end, address.port);
  if (error != std::errc{} || stop != end) throw invalid();

  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  const auto allowed = [&](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_' ||
           (bracketed && (c == ':' || c == '%'));
  };
  if (host.size() > 253 || !std::all_of(host.begin(), host.end(), allowed)) throw invalid();
  address.host = host;
  return address;
}

std::string Address::to_string() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

bool Address::is_loopback() const {
  return host == "localhost" || host == "::1" ||
         (host.starts_with("127.") && host.find_first_not_of("0123456789.") == std::string::npos);
}

}  // namespace libatoll::net
