#pragma once

#include <string>
#include <vector>

namespace libatoll::cli {

inline constexpr int kMostPeers = 1 << 16;

struct Host {
  std::string name;  ///< As ssh takes it. It cannot pass for an option, and holds no shell syntax.
  int peers = 0;
};

/// Reads "a,b" or "a:2,b:4". Hosts with no count share what the others leave of `peers`, which is 0
/// if it was not given. Throws std::invalid_argument.
std::vector<Host> parse_hosts(const std::string& list, int peers);

}  // namespace libatoll::cli
