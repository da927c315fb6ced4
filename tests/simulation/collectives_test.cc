#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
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

// One call of the seed's choice, whose result says who was in it. All peers make the same.
void make_call(Group& group, std::uint64_t choice, std::size_t size) {
  using enum Algorithm;
  auto values = own_bits(group, size);
  const auto count_bits = [](const std::vector<std::int32_t>& all) {
    return std::popcount(std::reduce(all.begin(), all.end(), 0U, std::bit_or{}));
  };
  const auto sums = std::to_array({automatic, one_hop, direct, ring, halving, two_level});
  const auto spreads = std::to_array({automatic, one_hop, direct, ring, tree, two_level});
  std::vector<std::int32_t> result(size);
  const auto into_result = [&](Call::Kind kind, Algorithm algorithm) {
    return Call{.kind = kind,
                .in = {std::span{values}},
                .out = {std::span{result}},
                .options = {.algorithm = algorithm}};
  };
  switch (choice % 6) {
    case 0:
      group.start(into_result(Call::Kind::allreduce, sums[choice / 6 % 6])).wait();
      return expect_sum_of_view(group, result);
    case 1:
      group.call(into_result(Call::Kind::broadcast, spreads[choice / 6 % 6]));
      EXPECT_EQ(std::ranges::count(result, result[0]), size);
      EXPECT_EQ(count_bits(result), 1);
      EXPECT_EQ(result == values, group.rank() == 0);
      return;
    case 2:
      group.call(into_result(Call::Kind::reduce, automatic));
      return group.rank() == 0 ? expect_sum_of_view(group, result) : void();
    case 3:
      values = own_bits(group, size + 8);
      return expect_sum_of_view(group, group.reduce_scatter(std::span{values}));
    case 4:
      values = own_bits(group, size + 8 + group.slot());
      values = choice / 6 % 2 == 0 ? group.allgather(std::span{values})
                                   : group.alltoall(std::span{values});
      EXPECT_EQ(count_bits(values), group.size());
      return;
    default:
      std::ranges::fill(values, group.size());
      group.send(std::span{values}, (group.rank() + 1) % group.size());
      EXPECT_EQ(group.recv<std::int32_t>((group.rank() + group.size() - 1) % group.size()), values);
  }
}

TEST(SimulatedCollectives, EveryCallIsRightOrRetriedInGroupsAndSubgroups) {
  for_each_seed(500, [](std::uint64_t seed) {
    const int peers = 2 + static_cast<int>(seed % 5);
    Cluster cluster(seed, peers);
    const std::size_t size = random_size(cluster.world);
    const std::int64_t first = cluster.world.between(0, 1000);
    for (int slot = 0; slot < peers; ++slot) {
      cluster.start(slot, {}, [&](Group& group, Host&) {
        Group half = group.atomic([&] { return *group.split(group.slot() % 2); });
        for (int i = 0; i < 3; ++i) {
          group.atomic([&] {
            for (int k = 0; k < 1 + group.slot() % 2; ++k) make_call(half, first + 7 * i + k, size);
            make_call(group, first + 11 * i, size);
          });
        }
      });
    }
    cluster.inject_faults(3, 20 * peers * (peers + 2));
    cluster.run();
    expect_only_victims_failed(cluster);
  });
}

TEST(SimulatedCollectives, OnALongLinkALargeSumTakesTwoDelays) {
  Cluster cluster(1, 4);
  cluster.world.latency = 40ms;
  cluster.world.bytes_per_second = 1e9;
  cluster.world.window = 4 << 20;
  for (int slot = 0; slot < 4; ++slot) {
    cluster.start(slot, {}, [&](Group& group, Host& host) {
      auto values = own_bits(group, 250'000);
      Duration start{};
      for (int i = 0; i < 12; ++i) {
        if (i == 2) start = host.now();
        group.allreduce(std::span{values}, Op::max, {.algorithm = Algorithm::direct});
      }
      // A hop takes from one latency to two.
      EXPECT_LT((host.now() - start) / 10, 4.2 * cluster.world.latency);
    });
  }
  cluster.run();
  expect_only_victims_failed(cluster);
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
