#pragma once

#include <mutex>
#include <set>
#include <thread>

#include "cli/agent_protocol.h"
#include "cli/supervisor.h"

namespace libatoll::cli {

/// Runs peers on one host, through an agent there. If they cannot start, it says why and stops the
/// supervisor. However this process or the connection ends, the agent kills them.
class RemoteHost {
 public:
  /// `command` runs the agent. `on_end` runs for each peer that ends, or is lost with the host.
  RemoteHost(Supervisor& supervisor, const std::vector<std::string>& command, const Orders& orders,
             std::function<void(int slot)> on_end);

  bool failed() const { return failed_; }

 private:
  bool take_event(std::string_view line);
  void on_agent_ended(const Supervisor::Ending& ending);
  void send(std::string_view bytes);

  Supervisor& supervisor_;
  std::string name_;
  std::function<void(int slot)> on_end_;
  pid_t pid_ = 0;
  std::set<int> running_;
  bool started_ = false;
  bool failed_ = false;
  std::string reason_;

  std::mutex mutex_;  // For the next two.
  net::Fd input_;
  std::string unsent_;
  // Heartbeats must go on while the main thread waits for a slow reader of the output.
  std::jthread heart_;
};

}  // namespace libatoll::cli
