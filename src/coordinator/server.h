#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "coordinator/machine.h"
#include "coordinator/store.h"
#include "net/channel.h"

namespace libatoll::coordinator {

struct ServerOptions {
  std::string folder;  ///< With none, nothing is stored.
  /// Port 0 keeps the folder's port, or takes a free one.
  net::Address listen;
  /// What the invite names, in place of the machine's own addresses.
  std::optional<net::Address> advertise;
  Settings settings;
  /// These names get slots 0, 1, and so on.
  std::vector<std::string> names;
  /// Runs on the loop if the folder cannot be written, after every peer has been told.
  std::function<void(const std::string& reason)> on_failure;
};

/// Runs a Machine on an Env: checks invites, stores decisions, and only then sends them. It belongs
/// to the loop.
class Server {
 public:
  /// Resumes from the folder, listens, and writes the owner invite. Throws Error.
  Server(net::Env& env, ServerOptions options);

  const Invite& invite() const { return invite_; }
  std::string invite_path() const { return store_.invite_path(); }
  const Ledger& ledger() const { return machine_->ledger(); }

  void on_process_ended(const std::string& name) { carry_out(machine_->on_process_ended(name)); }
  /// Runs `task` as soon as nobody is connected.
  void when_idle(net::Task task);

 private:
  struct Connection {
    std::shared_ptr<net::Channel> channel;
    std::unique_ptr<net::Pending> deadline;  // Set until it has shown a valid invite.
    bool admitted = false;
  };

  void accept(std::unique_ptr<net::Stream> stream);
  void receive(PeerId id, const net::Frame& frame);
  void greet(PeerId id, Hello hello);
  void drop(PeerId id, const std::string& reason);
  void send_last(PeerId id, const Dismissal& dismissal);
  void carry_out(const Output& output);

  net::Env& env_;
  ServerOptions options_;
  DirectoryStore store_;
  Invite invite_;
  std::unique_ptr<Machine> machine_;
  std::map<PeerId, Connection> connections_;
  std::set<PeerId> strangers_;
  std::map<int, std::unique_ptr<net::Pending>> timers_;
  net::Task on_idle_;
  PeerId last_id_ = 0;
  std::unique_ptr<net::Listener> listener_;  // Null after a failure.
};

}  // namespace libatoll::coordinator
