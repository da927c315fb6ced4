#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "cli/backoff.h"
#include "cli/supervisor.h"

namespace libatoll::cli {

/// The peers that one machine runs. A launch numbers its peers from 0, across its machines.
struct PeersPlan {
  std::vector<std::string> command;
  std::string invite;
  std::string invite_file;   ///< If set, peers read it, so that a restart sees its changes.
  std::string family;        ///< How names start, if they are not the run's own peer-0 and up.
  std::string guest_invite;  ///< If set, for the peers from `first_guest` on.
  int first_guest = 0;
  int first = 0;
  int count = 0;
  /// Those of the machine's peers that are still to run, and how often each may be restarted.
  std::map<int, int> restarts;
  std::string host;  ///< Its name in messages; empty if the launch has only this machine.
  bool prefix_output = true;

  /// Makes this the plan of the next machine.
  void take_next(int peers, int restarts_each);
  std::string name_of(int number) const;
};

/// Runs once for each peer, when its last attempt is over.
using OnPeerEnd = std::function<void(int number, bool succeeded)>;

/// Starts peers on this machine, with its cores and GPUs shared out, restarts those that die, and
/// reports how they end.
class LocalPeers {
 public:
  /// Throws Error if the command cannot be run.
  LocalPeers(Supervisor& supervisor, PeersPlan plan, OnPeerEnd on_end,
             std::function<void(int number)> on_restart = {});

 private:
  void start(int number);
  void restart(int number);
  void on_death(int number, const std::string& how);

  Supervisor& supervisor_;
  PeersPlan plan_;
  OnPeerEnd on_end_;
  std::function<void(int number)> on_restart_;
  net::Fd invite_;
  net::Fd guest_invite_;
  std::map<std::string, std::string> environment_;
  std::vector<std::string> gpus_;
  std::string where_;
  std::map<int, Backoff> backoffs_;
};

}  // namespace libatoll::cli
