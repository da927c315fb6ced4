#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "coordinator/machine.h"
#include "coordinator/relay.h"
#include "coordinator/store.h"
#include "net/channel.h"

namespace libatoll::coordinator {

struct ServerOptions {
  std::string folder;  ///< With none, nothing is stored.
  /// Optional: holds all in place of the folder, which still gets the invite.
  std::shared_ptr<Shelf> shelf;
  /// Port 0 keeps the folder's port, or takes a free one.
  net::Address listen;
  /// What the invite names, in place of the machine's own addresses.
  std::optional<net::Address> advertise;
  Settings settings;
  /// These names get slots 0, 1, and so on.
  std::vector<std::string> names;
  /// Runs on the loop if the folder cannot be written, after every peer has been told.
  std::function<void(const std::string& reason)> on_failure;
  /// Runs on the loop once the shelf has thrown Deposed, and the server has closed its port and its
  /// connections. It must not destroy the server.
  std::function<void(const std::string& reason)> on_deposed;
};

/// Runs a Machine on an Env: checks invites, stores decisions, and only then sends them. It belongs
/// to the loop.
class Server {
 public:
  /// Resumes from the folder, listens, and writes the owner invite. Throws Error.
  Server(net::Env& env, ServerOptions options);

  const Invite& invite() const { return invite_; }
  /// For the guests that the settings name.
  Invite guest_invite() const;
  std::string invite_path() const { return options_.folder + '/' + kInviteFile; }
  const Ledger& ledger() const { return machine_->ledger(); }

  void on_process_ended(const std::string& name);
  /// Adds these to the invite, in place of the last such, and tells the peers.
  void set_standbys(const std::vector<net::Address>& standbys);
  /// Runs `task` as soon as nobody is connected.
  void when_idle(net::Task task);

 private:
  // Connections are numbered as they come.
  using Call = std::uint64_t;
  // A token bucket.
  struct Allowance {
    bool spend(net::Duration now);

    double most;
    double per_second;
    double left = most;
    net::Duration counted{};
  };
  struct Connection {
    std::shared_ptr<net::Channel> channel;
    std::unique_ptr<net::Pending> deadline;  // Set until it has shown a valid invite.
    PeerId peer = 0;                         // Set from then on.
    std::optional<Allowance> messages;       // A guest's.
  };

  void start_machine(Ledger ledger);
  void watch_clock();
  bool has_slept();
  void close_all();

  void accept(std::unique_ptr<net::Stream> stream);
  void receive(Call call, const net::Frame& frame);
  void greet(Call call, Hello hello);
  void drop(Call call, const std::string& reason);
  void send_last(Call call, const Dismissal& dismissal);
  void send_addresses(Call call);

  void carry_out(Output output);
  void flush();
  bool guard(const std::function<void()>& store);
  void announce(const Output& output);

  net::Env& env_;
  ServerOptions options_;
  Store store_;
  Invite invite_;
  std::size_t own_addresses_ = 0;  // The first of the invite's.
  std::unique_ptr<Machine> machine_;
  std::vector<std::string> ended_;

  std::map<Call, Connection> connections_;
  std::map<PeerId, Call> calls_;
  std::set<Call> strangers_;
  Call last_call_ = 0;
  Allowance guest_arrivals_{2.0 * kMostGuests, 20};
  Relay relay_{env_};

  std::vector<Output> unstored_;  // One write serves all events that came together.
  std::unique_ptr<net::Pending> flushing_;
  std::map<int, std::unique_ptr<net::Pending>> timers_;
  std::unique_ptr<net::Pending> ticking_;
  net::Duration awake_at_{};
  net::Task on_idle_;
  std::unique_ptr<net::Listener> listener_;  // Null after a failure.
};

}  // namespace libatoll::coordinator
