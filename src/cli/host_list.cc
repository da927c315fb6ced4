#include "cli/host_list.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <set>
#include <sstream>
#include <stdexcept>

namespace libatoll::cli {
namespace {

Host parse_host(const std::string& text) {
  const auto invalid = [&](const char* why) {
    return std::invalid_argument(fmt::format("--hosts has {:?}, but {}", text, why));
  };
  Host host{text};
  const std::size_t colon = text.rfind(':');
  // An IPv6 address takes a count only after brackets.
  if (colon != std::string::npos && (text.find(':') == colon || text[colon - 1] == ']')) {
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data() + colon + 1, end, host.peers);
    if (error != std::errc{} || stop != end || host.peers < 1 || host.peers > kMostPeers)
      throw invalid("what follows the colon must be a number of peers, from 1");
    host.name.resize(colon);
  }
  const std::size_t start = host.name.rfind('@') + 1;
  if (host.name.ends_with(']') && host.name[start] == '[' && text.find(':') < host.name.size()) {
    host.name.pop_back();
    host.name.erase(start, 1);
  }
  if (host.name.starts_with('-') || host.name[start] == '-')
    throw invalid("a name cannot start with '-'");
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view(".-_@:%").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (start == host.name.size() || !std::ranges::all_of(host.name, allowed))
    throw invalid("a host is written [USER@]NAME[:PEERS]");
  return host;
}

}  // namespace

std::vector<Host> parse_hosts(const std::string& list, int peers) {
  std::vector<Host> hosts;
  std::set<std::string> names;
  long counted = 0;
  long uncounted = 0;
  std::istringstream items(list + ',');
  for (std::string item; std::getline(items, item, ',');) {
    const Host& host = hosts.emplace_back(parse_host(item));
    if (!names.insert(host.name).second) {
      throw std::invalid_argument(
          fmt::format("--hosts has {0} twice; for two peers there, write {0}:2", host.name));
    }
    counted += host.peers;
    uncounted += host.peers == 0 ? 1 : 0;
  }
  if (counted > kMostPeers)
    throw std::invalid_argument(fmt::format("a run has at most {} peers", kMostPeers));
  if (peers == 0 && uncounted > 0)
    throw std::invalid_argument("give -n, or a count for every host, as in --hosts a:2,b:4");
  long left = peers == 0 ? 0 : peers - counted;
  if (uncounted == 0 ? left != 0 : left < uncounted) {
    throw std::invalid_argument(fmt::format("-n is {}, but --hosts needs {}{}", peers,
                                            uncounted > 0 ? "at least " : "", counted + uncounted));
  }
  for (Host& host : hosts) {
    if (host.peers > 0) continue;
    host.peers = static_cast<int>((left + uncounted - 1) / uncounted);
    left -= host.peers;
    --uncounted;
  }
  return hosts;
}

}  // namespace libatoll::cli
