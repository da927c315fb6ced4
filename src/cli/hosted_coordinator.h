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

/// A coordinator on its own thread, with its folder locked against a second one. If it fails, it
/// logs why and sends this process SIGTERM.
class HostedCoordinator {
 public:
  /// Creates the folder if need be; with none it writes no file. Throws Error.
  explicit HostedCoordinator(coordinator::ServerOptions options);
  ~HostedCoordinator() { env_.stop(); }

  const coordinator::Invite& invite() const { return server_->invite(); }
  std::string invite_path() const { return server_->invite_path(); }
  bool failed() const { return failed_; }

  void on_process_ended(const std::string& name) {
    env_.post([this, name] { server_->on_process_ended(name); });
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
