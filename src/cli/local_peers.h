#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cli/supervisor.h"

namespace libatoll::cli {

/// The peers that one machine runs.
struct PeersPlan {
  std::vector<std::string> command;
  std::string invite;
  int first_slot = 0;
  int count = 0;
  std::string host;  ///< Its name in messages; empty if the launch has only this machine.
  bool prefix_output = true;
};

/// Starts peers on this machine, with its cores and GPUs shared out, and reports how they end.
class LocalPeers {
 public:
  /// Throws Error if the command cannot be run.
  LocalPeers(Supervisor& supervisor, const PeersPlan& plan, std::function<void(int slot)> on_end);

  bool failed() const { return failed_; }

 private:
  net::Fd invite_;
  std::function<void(int slot)> on_end_;
  bool failed_ = false;
};

}  // namespace libatoll::cli
