#pragma once

#include <atomic>
#include <memory>

#include "cli/options.h"
#include "coordinator/server.h"
#include "net/real/real_env.h"

namespace libatoll::cli {

/// These throw std::invalid_argument. In a launched run, peer-k has slot k.
coordinator::ServerOptions options_for_serve(const CoordinatorOptions& options);
coordinator::ServerOptions options_for_launch(const CoordinatorOptions& options);

/// Creates a folder if need be, and keeps other coordinators out of it. Throws Error.
net::Fd lock_folder(const std::string& folder);

std::string describe(const std::vector<net::Address>& addresses);
void explain_joining(const std::string& invite_path);

/// A coordinator on its own thread. If it fails, it logs why and sends this process SIGTERM.
class HostedCoordinator {
 public:
  /// Locks the folder, unless the run is on a shelf; with no folder it writes no file. Throws
  /// Error.
  explicit HostedCoordinator(coordinator::ServerOptions options,
                             const std::vector<net::Address>& standbys = {});
  ~HostedCoordinator() { env_.stop(); }

  const coordinator::Invite& invite() const { return server_->invite(); }
  coordinator::Invite guest_invite() const { return server_->guest_invite(); }
  std::string invite_path() const { return server_->invite_path(); }
  bool failed() const { return failed_; }

  void on_process_ended(const std::string& name) {
    env_.post([this, name] { server_->on_process_ended(name); });
  }
  void set_standbys(const std::vector<net::Address>& standbys) {
    env_.post([this, standbys] { server_->set_standbys(standbys); });
  }
  /// Runs `task` on that thread, as soon as nobody is connected.
  void when_idle(net::Task task) {
    env_.post([this, task = std::move(task)] { server_->when_idle(task); });
  }

 private:
  net::Fd lock_;
  net::RealEnv env_;
  std::atomic<bool> failed_ = false;
  std::unique_ptr<coordinator::Server> server_;
  std::unique_ptr<net::Pending> stopping_;
};

}  // namespace libatoll::cli
