#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "atoll/group.h"
#include "coordinator/server.h"
#include "group/session.h"
#include "simulation/world.h"

namespace libatoll::sim {

/// The real coordinator and real peers in a world. Peer k is named "pk" and has slot k.
class Cluster {
 public:
  static constexpr double kSilence = 2;

  /// The network's figures come from the seed. The first view waits for `founders` peers.
  Cluster(std::uint64_t seed, int founders, int latecomers = 0, double silence = kSilence,
          int guests = 0);

  static std::string name_of(int slot) { return "p" + std::to_string(slot); }
  /// Its newest.
  Host& host(int slot) const { return *hosts_.at(slot); }
  Host& coordinator() const { return *coordinator_; }
  const coordinator::Server& server() const { return *server_; }

  using Program = std::function<void(Group&, Host&)>;
  /// A slot that is started again gets a new host.
  void start(int slot, Duration delay, Program program);
  /// For a program: as Host::sleep, but it does the communication thread's work meanwhile.
  static void compute(Group& group, Host& host, Duration time);
  void kill(int slot, bool restart);
  /// Kills the coordinator now, and starts it from its folder after that time.
  void restart_coordinator(Duration downtime);
  /// Schedules up to `most` random faults among the next `writes` writes.
  void inject_faults(int most, std::int64_t writes);
  /// Ends the test program if some peer hangs, since its thread could never be joined.
  void run(Duration limit = std::chrono::minutes(10));

  World world;
  std::function<void(int slot, SessionOptions&)> configure = [](int, SessionOptions&) {};
  /// Runs when a peer's program has ended.
  std::function<void(int slot)> on_exit = [](int) {};
  /// What ended each peer's program, by slot.
  std::map<int, std::string> errors;
  /// Those that a fault may rightly have removed.
  std::set<int> victims;
  /// Whether a fault may start a peer that it has killed again.
  bool restarts = false;
  /// Runs when the coordinator has stored its ledger, before it says anything of that.
  std::function<void(const coordinator::Ledger&)> on_store = [](const coordinator::Ledger&) {};

 private:
  void inject_fault();

  std::uint64_t seed_;
  std::map<int, Host*> hosts_;
  std::map<int, Program> programs_;
  std::vector<std::string> ended_;
  int started_ = 0;
  coordinator::ServerOptions options_;
  int stores_until_crash_ = -1;
  std::shared_ptr<Host> coordinator_;
  std::unique_ptr<coordinator::Server> server_;
  coordinator::Invite invite_;
  coordinator::Invite guest_invite_;
};

/// Calls `test` with each seed until one fails, and names that one. ATOLL_SEED picks one seed, and
/// ATOLL_BATCH=k the k-th run of `usual` seeds.
void for_each_seed(int usual, const std::function<void(std::uint64_t)>& test);

}  // namespace libatoll::sim
