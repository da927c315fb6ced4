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

topology::Topology graph_for(std::int64_t choice) {
  return std::to_array({topology::ring(), topology::ring({.directed = true}), topology::star(),
                        topology::exponential(), topology::one_peer(), topology::mesh()})
      .at(choice % 6);
}

// Each peer brings its rank and the step, so values from another call or view would show.
void average_ranks(Group& group, const topology::Topology& graph, std::int64_t step,
                   std::size_t size) {
  const auto value = [&](int rank) { return static_cast<double>(rank + 10 * step); };
  std::vector<double> values(size, value(group.rank()));
  std::vector<double> result(size);
  group.call({.kind = Call::Kind::neighbor_allreduce,
              .in = {std::span{values}},
              .out = {std::span{result}},
              .neighbors = {graph, step}});
  const topology::Neighborhood edges = graph.at(group.rank(), group.size(), step);
  double expected = edges.self * value(group.rank());
  for (const auto [rank, weight] : edges.in) expected += weight * value(rank);
  EXPECT_NEAR(result[0], expected, 1e-9);
  EXPECT_EQ(std::ranges::count(result, result[0]), size);
}

TEST(SimulatedNeighbors, AveragesAreRightOrNameTheLostAndThenHeal) {
  for_each_seed(200, [](std::uint64_t seed) {
    const int peers = 2 + static_cast<int>(seed % 5);
    Cluster cluster(seed, peers);
    const std::size_t size = random_size(cluster.world) / 2 + 1;
    const topology::Topology graph = graph_for(cluster.world.between(0, 5));
    for (int slot = 0; slot < peers; ++slot) {
      cluster.start(slot, {}, [&](Group& group, Host& host) {
        const auto steps = [&] {
          for (int step = 0; step < 4; ++step) {
            host.sleep(host.world().between(0ms, 5ms));
            average_ranks(group, graph, step, size);
          }
        };
        try {
          steps();
        } catch (const PeerLost&) {
          EXPECT_FALSE(cluster.victims.empty());
        }
        group.heal();
        group.atomic(steps);
      });
    }
    cluster.inject_faults(3, 12 * peers * (peers + 2));
    cluster.run();
    expect_only_victims_failed(cluster);
  });
}

// Peers that agree with all their neighbors must get the right result, and no other peer any.
TEST(SimulatedNeighbors, WhateverEachPeerCallsNoneHangsOrMixesWithAnother) {
  for_each_seed(200, [](std::uint64_t seed) {
    const int peers = 2 + static_cast<int>(seed % 5);
    Cluster cluster(seed, peers);
    const std::size_t size = random_size(cluster.world) / 2 + 1;
    constexpr std::int64_t kSumOfAll = 6;
    std::vector choices(4, std::vector<std::int64_t>(peers));
    for (auto& by_rank : choices) {
      std::ranges::fill(by_rank, cluster.world.between(0, kSumOfAll));
      for (int odd = 0; odd < 2; ++odd) {
        by_rank[cluster.world.between(0, peers - 1)] = cluster.world.between(0, kSumOfAll);
      }
    }
    const auto agrees = [&](int rank, int step) {
      const std::int64_t own = choices[step][rank];
      const auto edges =
          (own == kSumOfAll ? topology::full() : graph_for(own)).at(rank, peers, step);
      const auto same = [&](topology::Edge edge) { return choices[step][edge.rank] == own; };
      return std::ranges::all_of(edges.in, same) && std::ranges::all_of(edges.out, same);
    };
    for (int slot = 0; slot < peers; ++slot) {
      cluster.start(slot, {}, [&](Group& group, Host&) {
        for (int step = 0; step < 4; ++step) {
          const std::int64_t own = choices[step][group.rank()];
          auto values = own_bits(group, size);
          try {
            own == kSumOfAll ? group.allreduce(std::span{values})
                             : average_ranks(group, graph_for(own), step, size);
            EXPECT_TRUE(agrees(group.rank(), step));
          } catch (const Mismatch& error) {
            EXPECT_FALSE(agrees(group.rank(), step)) << error.what();
          }
        }
        group.barrier();
      });
    }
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
