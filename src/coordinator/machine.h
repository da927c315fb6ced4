#pragma once

#include <deque>
#include <string>

#include "coordinator/atomic_block.h"
#include "coordinator/guest_list.h"
#include "coordinator/link_reports.h"
#include "coordinator/recovery.h"
#include "coordinator/roster.h"
#include "coordinator/run.h"

namespace libatoll::coordinator {

/// The coordinator as a state machine: an event goes in, and what to store and send comes out. It
/// has no clock, socket or file, and the same events always give the same output.
class Machine {
 public:
  Machine(Settings settings, Ledger ledger);
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;

  /// The first event.
  Output start();
  /// The id of a peer from before the restart, which its new connection takes; else 0.
  PeerId expects(const std::string& fingerprint) const { return recovery_.expects(fingerprint); }

  /// The first message of a peer is a Hello, whose invite and version the caller has checked.
  Output on_message(PeerId id, FromPeer message);
  Output on_lost(PeerId id, const std::string& reason);
  Output on_timer(int run);
  /// A launched process has ended, so no view should wait for it.
  Output on_process_ended(const std::string& name);

  const Ledger& ledger() const { return ledger_; }

 private:
  // Peers that wait in one kind of request, and those whom they wait for.
  struct Gathering {
    std::string what;
    std::vector<PeerId> entrants;
    std::vector<PeerId> missing;
  };

  /// Says whether the machine must settle.
  bool handle(PeerId id, FromPeer message);
  bool has_missed_commit(const Recap& recap) const;
  void recover();
  void greet(PeerId id, const Hello& hello);
  void ban(PeerId asker, const Hello& hello);
  void lose(PeerId id, const std::string& reason);
  bool enter(PeerId id, Enter enter);
  void withdraw(PeerId id, const Withdraw& withdraw);

  Output settle();
  void forget_departed();
  void heal();
  int run_for(const Peer& peer);
  std::map<int, std::vector<PeerId>> entrants_by_run();
  std::vector<Gathering> gatherings();
  bool break_deadlock(const std::vector<Gathering>& all);

  Ledger ledger_;
  Output output_;
  Roster roster_;
  LinkReports links_{roster_};
  AtomicBlock atomic_{roster_, ledger_, output_};
  Recovery recovery_{roster_};
  GuestList guests_{roster_, ledger_, output_};
  std::deque<Run> runs_;
  // Peers wait only in one round, and those that they wait for need hear of no more of them.
  bool plain_ = false;
};

}  // namespace libatoll::coordinator
