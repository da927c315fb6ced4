#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "cli/local_peers.h"

// `atoll launch --hosts` runs `atoll agent` on each host. The agent's standard input brings its
// orders, and then single bytes: heartbeats, and the numbers of signals for its peers. Its standard
// error takes events back, between the peers' lines, which all have a prefix.

namespace libatoll::cli {

struct Orders {
  PeersPlan peers;
  std::string folder;
  std::map<std::string, std::string> environment;
  int silence = 0;  ///< Seconds with no heartbeat after which the agent kills its peers.
  double stop_timeout = 0;
  bool check_coordinator = true;  ///< Whether one that cannot be reached at first is an error.

  /// Fields that end in a zero byte, so that any other byte stays as it is.
  std::string encode() const;
  /// Throws Error if they are from another version.
  static Orders decode(const std::function<char()>& next_byte);
};

inline constexpr char kHeartbeat = 0;

inline constexpr std::string_view kStarted = "atoll agent: started";
/// Before the reason.
inline constexpr std::string_view kFailed = "atoll agent: failed: ";
/// These come before a peer's number. After the first two, it will not run again.
inline constexpr std::string_view kSucceeded = "atoll agent: succeeded ";
inline constexpr std::string_view kDied = "atoll agent: died ";
inline constexpr std::string_view kRestarted = "atoll agent: restarted ";

}  // namespace libatoll::cli
