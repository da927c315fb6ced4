#include <fmt/core.h>
#include <gtest/gtest.h>

#include "simulation/training.h"

namespace libatoll::sim {
namespace {

using namespace std::chrono_literals;

// Prints what a round costs on links of 1 Gbit/s with 20 to 40 ms each way. Heartbeats are left
// out.
void train_at_scale(int peers) {
  constexpr int kRounds = 5;
  Cluster cluster(2, peers, 0, 3600);
  cluster.world.latency = 20ms;
  cluster.world.bytes_per_second = 125e6;
  cluster.world.window = 1 << 20;
  Training training(cluster, 1000, Compression::int8);
  training.total_steps = kRounds * Training::kSyncEvery;

  std::vector<Duration> busy;
  std::size_t ledger_bytes = 0;
  cluster.on_store = [&, audit = cluster.on_store](const coordinator::Ledger& ledger) {
    const auto start = std::chrono::steady_clock::now();
    audit(ledger);
    cluster.coordinator().busy -= std::chrono::steady_clock::now() - start;
    if (busy.size() == training.commits.size()) return;
    busy.push_back(cluster.coordinator().busy);
    ledger_bytes = cluster.world.files.at("run/ledger.json").size();
  };
  for (int slot = 0; slot < peers; ++slot) training.start(slot, {}, {.longest_step = 4us});
  cluster.run();
  ASSERT_EQ(training.finals.size(), peers);
  ASSERT_EQ(training.commits.size(), kRounds);
  fmt::print(
      "{} peers: a round takes {:.0f} ms, and the coordinator {:.2f} ms of a core and one write of "
      "{} kB\n",
      peers, 1e3 * net::seconds(training.commits.back() - training.commits[0]) / (kRounds - 1),
      1e3 * net::seconds(busy.back() - busy[0]) / (kRounds - 1), ledger_bytes / 1000);
}

TEST(SimulatedScale, EightPeersAgree) { train_at_scale(8); }
TEST(SimulatedScale, SixtyFourPeersAgree) { train_at_scale(64); }
// It takes minutes and gigabytes, so only `make scale` runs it.
TEST(SimulatedScale, DISABLED_AThousandPeersAgree) { train_at_scale(1000); }

}  // namespace
}  // namespace libatoll::sim
