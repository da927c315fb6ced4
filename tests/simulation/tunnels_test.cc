// Peers that cannot be dialed.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <list>

#include "simulation/firewall.h"
#include "simulation/training.h"

namespace libatoll::sim {
namespace {

using namespace std::chrono_literals;

const Duration kSilence = net::from_seconds(Cluster::kSilence);

// Each peer adds its own bit, so a sum says who is in it.
int sum_with_all(Group& group, std::size_t size) {
  std::vector<std::int32_t> bits(size, 1 << group.slot());
  const int counted = group.atomic([&] {
    group.allreduce(std::span{bits});
    return group.size();
  });
  EXPECT_EQ(std::ranges::count(bits, bits[0]), size);
  EXPECT_EQ(std::popcount(static_cast<unsigned>(bits[0])), counted);
  return counted;
}

// The first `open` peers can be dialed. Which are the older is up to the seed.
class Sites : public Cluster {
 public:
  Sites(std::uint64_t seed, int peers, int open, int latecomers = 0)
      : Cluster(seed, peers, latecomers), peers(peers) {
    size = world.between(0, 7) == 0 ? 70'000 : world.between(1, 500);
    if (size > 500) world.window = std::max<std::size_t>(world.window, 64 << 10);
    configure = [this, open](int slot, SessionOptions& options) {
      host(slot).set_relay({options.invite->addresses, options.invite->fingerprint});
      if (slot < open) return;
      walls.emplace_back(host(slot), static_cast<Firewall::Kind>(world.between(0, 1)));
    };
  }

  void start_all(const Program& program) {
    for (int slot = 0; slot < peers; ++slot) {
      start(slot, world.between(0ms, 10 * world.latency), program);
    }
  }

  /// Each has one stream beside them, for control.
  std::size_t tunnels_at_coordinator(int slot) const {
    return host(slot).streams_to(coordinator()) - 1;
  }

  void expect_only_victims_failed() const {
    for (const auto& [slot, error] : errors) {
      EXPECT_TRUE(victims.contains(slot)) << "slot " << slot << ": " << error;
    }
  }

  const int peers;
  std::size_t size;
  std::list<Firewall> walls;
};

TEST(Tunnels, PeersMeetSoonAndUseTheCoordinatorOnlyIfNoneOfThemCanBeDialed) {
  for_each_seed(100, [](std::uint64_t seed) {
    const int peers = 2 + static_cast<int>(seed % 4);
    const int open = static_cast<int>(seed / 4 % (peers + 1));
    Sites sites(seed, peers, open);
    sites.start_all([&](Group& group, Host& host) {
      const Duration start = host.now();
      group.barrier();
      EXPECT_LT(host.now() - start, kSilence / 2 + 25 * sites.world.latency);
      EXPECT_EQ(sum_with_all(group, sites.size), peers);
      host.sleep(2 * kSilence);
      EXPECT_EQ(sites.tunnels_at_coordinator(group.slot()), open == 0 ? peers - 1 : 0);
      EXPECT_EQ(sum_with_all(group, sites.size), peers);
    });
    sites.run();
    sites.expect_only_victims_failed();
  });
}

TEST(Tunnels, ADirectLinkWinsOnALongPath) {
  for_each_seed(30, [](std::uint64_t seed) {
    Sites sites(seed, 2, 1 + static_cast<int>(seed % 2));
    sites.world.latency = sites.world.between(27ms, 100ms);  // A round trip is three of these.
    sites.start_all([&](Group& group, Host& host) {
      sum_with_all(group, sites.size);
      host.sleep(kSilence);
      EXPECT_EQ(host.streams_to(sites.host(1 - group.slot())), 8);
      EXPECT_EQ(sites.tunnels_at_coordinator(group.slot()), 0);
      group.barrier();
    });
    sites.run();
    sites.expect_only_victims_failed();
  });
}

TEST(Tunnels, ALinkLeavesTheRelayOnceThereIsADirectWay) {
  for_each_seed(20, [](std::uint64_t seed) {
    Sites sites(seed, 2, 0);
    sites.start_all([&](Group& group, Host& host) {
      sum_with_all(group, sites.size);
      EXPECT_EQ(sites.tunnels_at_coordinator(group.slot()), 1);
      group.barrier();
      if (group.slot() == 0) sites.walls.pop_front();
      for (int i = 0; i < 12; ++i) {
        EXPECT_EQ(sum_with_all(group, sites.size), 2);
        host.sleep(kSilence / 2);
      }
      EXPECT_EQ(sites.tunnels_at_coordinator(group.slot()), 0);
      group.barrier();
    });
    sites.run();
    sites.expect_only_victims_failed();
  });
}

TEST(Tunnels, NobodyIsLostWithATunnelThatBreaksOrFallsSilent) {
  for_each_seed(100, [](std::uint64_t seed) {
    Sites sites(seed, 2 + static_cast<int>(seed % 3), 0);
    World& world = sites.world;
    const auto harm = [&] {
      const int slot = static_cast<int>(world.between(0, sites.peers - 1));
      const auto streams =
          static_cast<std::int64_t>(sites.host(slot).streams_to(sites.coordinator()));
      if (streams < 2) return;
      const auto how = world.between(0, 3) == 0 ? &Host::mute_stream_to : &Host::reset_stream_to;
      (sites.host(slot).*how)(sites.coordinator(), world.between(1, streams - 1));
    };
    sites.start_all([&](Group& group, Host&) {
      for (int i = 0; i < 6; ++i) {
        if (group.slot() == 0 && i < 3) world.after_writes(world.between(1, 40), harm);
        EXPECT_EQ(sum_with_all(group, sites.size), sites.peers);
      }
    });
    sites.run();
    sites.expect_only_victims_failed();
  });
}

TEST(Tunnels, TheOthersGoOnWhenThePeerThatCarriesTheirTunnelsDiesFreezesOrLeaves) {
  for_each_seed(90, [](std::uint64_t seed) {
    Sites sites(seed, 3 + static_cast<int>(seed % 2), 1);
    World& world = sites.world;
    sites.victims = {0};
    sites.start_all([&](Group& group, Host& host) {
      group.barrier();
      host.sleep(2 * kSilence);
      sum_with_all(group, sites.size);
      if (group.slot() == 0) {
        if (seed % 3 == 0) return;
        world.after_writes(world.between(1, 20),
                           [&] { seed % 3 == 1 ? host.crash() : host.freeze(10 * kSilence); });
        sum_with_all(group, sites.size);
        return;
      }
      for (int i = 0; i < 3; ++i) sum_with_all(group, sites.size);
      EXPECT_EQ(sum_with_all(group, sites.size), sites.peers - 1);
    });
    sites.run();
    sites.expect_only_victims_failed();
  });
}

TEST(Tunnels, EveryMessageArrivesThoughItsSenderAndTheCarrierLeaveAtOnce) {
  for_each_seed(40, [](std::uint64_t seed) {
    Sites sites(seed, 3, static_cast<int>(seed % 2));
    sites.start_all([&](Group& group, Host& host) {
      group.barrier();
      host.sleep(seed % 4 < 2 ? 2 * kSilence : 0s);
      for (std::int32_t i = 0; i < 5 && group.slot() > 0; ++i) {
        std::vector<std::int32_t> values(sites.size, i);
        if (group.slot() == 1) group.send(std::span{values}, 2);
        if (group.slot() == 2) {
          EXPECT_EQ(group.recv<std::int32_t>(1), values);
        }
      }
    });
    sites.run();
    sites.expect_only_victims_failed();
    EXPECT_LT(sites.world.now(), 5 * kSilence) << "a peer was slow to leave";
  });
}

TEST(Tunnels, BlocksCommitOnTheSurvivorsOfAnyFaults) {
  for_each_seed(200, [](std::uint64_t seed) {
    const int peers = 2 + static_cast<int>(seed % 4);
    Sites sites(seed, peers, static_cast<int>(seed / 4 % peers));
    sites.start_all([&](Group& group, Host& host) {
      for (int i = 0; i < 5; ++i) {
        sum_with_all(group, sites.size);
        host.sleep(sites.world.between(0ms, 300ms));
      }
    });
    sites.inject_faults(3, 60 * peers * peers);
    sites.run();
    sites.expect_only_victims_failed();
  });
}

TEST(Tunnels, NobodyIsLostWithACoordinatorThatRestartsOrFreezes) {
  for_each_seed(60, [](std::uint64_t seed) {
    Sites sites(seed, 2 + static_cast<int>(seed % 3), 0);
    World& world = sites.world;
    const Duration away = world.between(0s, 5 * kSilence);
    sites.start_all([&](Group& group, Host&) {
      if (group.slot() == 0) {
        world.after_writes(world.between(1, 30 * sites.peers), [&] {
          seed % 2 == 0 ? sites.restart_coordinator(away) : sites.coordinator().freeze(away);
        });
      }
      for (int i = 0; i < 6; ++i) EXPECT_EQ(sum_with_all(group, sites.size), sites.peers);
    });
    sites.run();
    sites.expect_only_victims_failed();
  });
}

TEST(Tunnels, TrainingKeepsItsPromisesThroughRandomFaults) {
  for_each_seed(200, [](std::uint64_t seed) {
    const int founders = 2 + static_cast<int>(seed % 3);
    Sites sites(seed, founders, static_cast<int>(seed / 3 % founders), 1);
    World& world = sites.world;
    sites.restarts = true;
    Training training(sites, sites.size, Compression::int8);
    for (int slot = 0; slot <= founders; ++slot) {
      training.start(slot, world.between(0ms, slot < founders ? 50ms : 3000ms),
                     {.longest_step = 600ms});
    }
    sites.inject_faults(4, 100 * founders * (founders + 2));
    sites.run();
    for (const auto& [slot, error] : sites.errors) {
      const auto says = [&error = error](const char* text) {
        return error.find(text) != std::string::npos;
      };
      EXPECT_TRUE(sites.host(slot).crashed() || says("that holds its model") ||
                  (sites.victims.contains(slot) && says("ahead of the run")))
          << "slot " << slot << ": " << error;
    }
  });
}

}  // namespace
}  // namespace libatoll::sim
