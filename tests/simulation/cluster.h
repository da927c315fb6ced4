#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "atoll/group.h"
#include "coordinator/server.h"
#include "simulation/world.h"

namespace libatoll::sim {

/// The real coordinator and real peers in a world. Peer k is named "pk" and has slot k.
class Cluster {
 public:
  static constexpr double kSilence = 2;

  /// The network's figures come from the seed. The first view waits for `founders` peers.
  Cluster(std::uint64_t seed, int founders, int latecomers = 0);

  static std::string name_of(int slot) { return "p" + std::to_string(slot); }
  Host& host(int slot) const { return *world.find(name_of(slot)); }
  Host& coordinator() const { return *coordinator_; }
  const coordinator::Server& server() const { return *server_; }

  void start(int slot, Duration delay, std::function<void(Group&, Host&)> program);
  /// Schedules up to `most` random faults among the next `writes` writes.
  void inject_faults(int most, std::int64_t writes);
  /// Ends the test program if some peer hangs, since its thread could never be joined.
  void run(Duration limit = std::chrono::minutes(5));

  World world;
  /// Runs when a peer's program has ended.
  std::function<void(int slot)> on_exit = [](int) {};
  /// What ended each peer's program, by slot.
  std::map<int, std::string> errors;
  /// Those that a fault may rightly have removed.
  std::set<int> victims;

 private:
  void inject_fault();

  std::uint64_t seed_;
  int started_ = 0;
  std::shared_ptr<Host> coordinator_;
  std::unique_ptr<coordinator::Server> server_;
};

/// Calls `test` with each seed until one fails, and names that one. ATOLL_SEED picks one seed, and
/// ATOLL_SEEDS sets how many are run.
void for_each_seed(int usual, const std::function<void(std::uint64_t)>& test);

}  // namespace libatoll::sim
