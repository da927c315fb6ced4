#pragma once

#include <mutex>
#include <thread>

#include "cli/agent_protocol.h"
#include "cli/supervisor.h"

namespace libatoll::cli {

/// Runs peers on one host, through an agent there. If they cannot start, it says why and stops the
/// supervisor. However this process or the connection ends, the agent kills them. The agent
/// restarts a peer that dies, and this starts another agent if the connection is lost.
class RemoteHost {
 public:
  /// `command` runs the agent.
  RemoteHost(Supervisor& supervisor, std::vector<std::string> command, Orders orders,
             OnPeerEnd on_end);

  /// Whether the last agent failed, or did not see its peers to their end.
  bool failed() const { return failed_; }

 private:
  void connect();
  void reconnect();
  bool take_event(std::string_view line);
  void on_agent_ended(const Supervisor::Ending& ending);
  void on_lost();
  void send(std::string_view bytes);

  Supervisor& supervisor_;
  std::vector<std::string> command_;
  Orders orders_;  // For the next agent.
  OnPeerEnd on_end_;
  Backoff backoff_;
  pid_t pid_ = 0;
  bool started_ = false;
  bool ever_started_ = false;
  bool failed_ = false;
  std::string reason_;

  std::mutex mutex_;  // For the next two.
  net::Fd input_;
  std::string unsent_;
  // Heartbeats must go on while the main thread waits for a slow reader of the output.
  std::jthread heart_;
};

}  // namespace libatoll::cli
