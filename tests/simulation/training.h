#pragma once

#include <map>
#include <vector>

#include "atoll/diloco.h"
#include "simulation/cluster.h"

namespace libatoll::sim {

/// Peers that train with DiLoCo, and an audit of each commit as it is stored and as each peer
/// applies it. A step moves each parameter by an amount of the peer's own, so the audit can tell
/// from a round's result exactly whose work is in it.
class Training {
 public:
  static constexpr int kSyncEvery = 3;

  struct Plan {
    int quits_at = -1;
    int stops_at = -1;
    int poisoned_at = -1;
    int stalls_at = -1;
    Duration longest_step = std::chrono::milliseconds(30);
  };

  Training(Cluster& cluster, std::size_t size, Compression compression);
  void start(int slot, Duration delay, Plan plan);

  int total_steps = 14;
  Grace grace = Grace::none();
  /// Changes a peer's options.
  std::function<void(int slot, DiLoCoOptions&)> configure = [](int, DiLoCoOptions&) {};

  /// The parameters of those that reached the end, by slot.
  std::map<int, std::vector<float>> finals;
  /// When each round was stored.
  std::vector<Duration> commits;

 private:
  using Key = std::pair<std::int64_t, std::int64_t>;  // A round, and its generation.
  // What a peer has done since it last took the shared model. Values are of the last parameter.
  struct Work {
    int slot = 0;
    float from = 0;
    int steps = 0;
    bool poisoned = false;
  };
  struct State {
    double shared = 0;
    double momentum = 0;
    std::vector<std::string> contributors;
    std::optional<std::uint64_t> bits;  // As the first peer saw them.
    int leaders = 0;
  };

  void train(Group& group, Host& host, const Plan& plan);
  void audit_commit(const coordinator::Ledger& ledger);
  void audit_peer(DiLoCo& run, const std::vector<float>& parameters, const Work& work);
  double tolerance() const { return compression_ == Compression::none ? 1e-4 : 0.02; }

  Cluster& cluster_;
  std::size_t size_;
  Compression compression_;
  std::map<std::string, Work> work_;
  std::map<Key, State> history_;
  coordinator::Epoch audited_ = 0;
  Key last_{};
};

}  // namespace libatoll::sim
