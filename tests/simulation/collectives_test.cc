#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "atoll/diloco.h"
#include "group/session.h"
#include "simulation/cluster.h"

namespace libatoll::sim {
namespace {

using namespace std::chrono_literals;

// Each peer adds its own bit, so a sum says who is in it.
std::vector<std::int32_t> own_bits(const Group& group, std::size_t size) {
  return std::vector<std::int32_t>(size, 1 << group.slot());
}

void expect_sum_of_view(const Group& group, const std::vector<std::int32_t>& sum) {
  EXPECT_EQ(std::ranges::count(sum, sum[0]), std::ssize(sum));
  EXPECT_EQ(std::popcount(static_cast<unsigned>(sum[0])), group.size());
  EXPECT_NE(sum[0] & 1 << group.slot(), 0);
}

void expect_only_victims_failed(const Cluster& cluster) {
  for (const auto& [slot, error] : cluster.errors) {
    EXPECT_TRUE(cluster.victims.contains(slot)) << "slot " << slot << ": " << error;
  }
}

std::size_t random_size(World& world) {
  const bool large = world.between(0, 7) == 0;
  if (large) world.window = std::max<std::size_t>(world.window, 64 << 10);
  return large ? 100'000 : world.between(1, 500);
}

TEST(SimulatedCollectives, AtomicBlocksCommitOnAllSurvivorsOrNone) {
  for_each_seed(400, [](std::uint64_t seed) {
    const int peers = 2 + static_cast<int>(seed % 4);
    Cluster cluster(seed, peers);
    const std::size_t size = random_size(cluster.world);
    // By first view, since a peer that was lost while it connected comes back to a new group.
    std::map<std::pair<std::uint64_t, int>, std::set<std::int32_t>> results;
    for (int slot = 0; slot < peers; ++slot) {
      cluster.start(slot, {}, [&](Group& group, Host& host) {
        const std::uint64_t first_view = group.session().view().epoch;
        for (int i = 0; i < 5; ++i) {
          auto values = own_bits(group, size);
          const int counted = group.atomic([&] {
            group.allreduce(std::span{values});
            EXPECT_EQ(values, own_bits(group, size)) << "written before the commit";
            host.sleep(host.world().between(0ms, 5ms));
            group.barrier();
            return group.size();
          });
          EXPECT_EQ(std::ranges::count(values, values[0]), size);
          EXPECT_EQ(std::popcount(static_cast<unsigned>(values[0])), counted);
          results[{first_view, i}].insert(values[0]);
        }
      });
    }
    cluster.inject_faults(3, 15 * peers * (peers + 2));
    cluster.run();
    expect_only_victims_failed(cluster);
    for (const auto& [key, sums] : results) EXPECT_EQ(sums.size(), 1) << "block " << key.second;
  });
}

TEST(SimulatedCollectives, PlainOnesAreRightOrNameTheLostAndThenHeal) {
  for_each_seed(400, [](std::uint64_t seed) {
    const int peers = 2 + static_cast<int>(seed % 4);
    Cluster cluster(seed, peers);
    const std::size_t size = random_size(cluster.world);
    std::set<std::string> gone;
    for (int slot = 0; slot < peers; ++slot) {
      cluster.start(slot, {}, [&](Group& group, Host&) {
        for (int i = 0; i < 8; ++i) {
          try {
            auto values = own_bits(group, size);
            group.allreduce(std::span{values});
            expect_sum_of_view(group, values);
          } catch (const PeerLost& lost) {
            for (const std::string& name : lost.peers()) {
              EXPECT_TRUE(gone.contains(name) || !cluster.victims.empty()) << lost.what();
            }
            group.heal();
          }
        }
        gone.insert(group.name());
      });
    }
    cluster.inject_faults(3, 10 * peers * peers);
    cluster.run();
    expect_only_victims_failed(cluster);
  });
}

TEST(SimulatedCollectives, APeerThatLeavesAtOnceStillDeliversItsLastFrames) {
  for_each_seed(100, [](std::uint64_t seed) {
    Cluster cluster(seed, 3);
    const std::size_t size = random_size(cluster.world);
    for (int slot = 0; slot < 3; ++slot) {
      cluster.start(slot, {}, [&](Group& group, Host&) {
        auto values = own_bits(group, size);
        group.broadcast(std::span{values}, 1);
        EXPECT_EQ(std::ranges::count(values, 2), size);
      });
    }
    cluster.run();
    expect_only_victims_failed(cluster);
  });
}

// The view changes under the one that waits: a peer joins the others while they train.
TEST(SimulatedCollectives, AnEarlyLeaverWaitsInABarrierForTheRest) {
  for_each_seed(100, [](std::uint64_t seed) {
    Cluster cluster(seed, 2, 1);
    for (int slot = 0; slot < 3; ++slot) {
      cluster.start(slot, slot == 2 ? 2s : 0s, [&](Group& group, Host& host) {
        std::vector<float> parameters(10);
        DiLoCo run(group, std::span{parameters}, {.sync_every = 2});
        for (const std::int64_t step : run.steps(12)) {
          if (group.slot() == 0 && step == 1) break;
          host.sleep(400ms);
          run.step();
        }
        run.finish();
        auto values = own_bits(group, 1);
        group.allreduce(std::span{values});
        EXPECT_EQ(values[0], 7);
      });
    }
    cluster.run();
    expect_only_victims_failed(cluster);
  });
}

}  // namespace
}  // namespace libatoll::sim
