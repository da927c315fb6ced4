// Windows, among peers that each go at their own pace.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <list>

#include "atoll/window.h"
#include "simulation/cluster.h"
#include "simulation/firewall.h"

namespace libatoll::sim {
namespace {

using namespace std::chrono_literals;

// Peer k starts with k in every element. Faults begin once all have the window. Peers stop when
// those are over and their estimates have met, or else after a minute.
class PushSum : public Cluster {
 public:
  static constexpr Duration kFaults = 1s;

  PushSum(std::uint64_t seed, topology::Topology graph)
      : Cluster(seed, peers_of(seed)), peers(peers_of(seed)), graph_(std::move(graph)) {
    // A large write has several frames, so a fault can cut it.
    size_ = world.between(0, 15) == 0 ? 17'000 : world.between(1, 50);
    if (size_ > 50) world.window = std::max<std::size_t>(world.window, 256 << 10);
    world.latency = std::min<Duration>(world.latency, 10ms);
  }

  int any_slot() { return static_cast<int>(world.between(0, peers - 1)); }

  /// A fault has had its effect after `time`. With `heals`, peers heal until so many are there.
  void go(const Task& fault, int faults, Duration time, int heals = 0) {
    for (int slot = 0; slot < peers; ++slot) {
      start(slot, {}, [&, slot](Group& group, Host& host) {
        std::vector<double> x(size_, slot);
        Window window = group.window(std::span{x}, graph_, true);
        if (++opened_ == peers) {
          for (int i = 0; i < faults; ++i) world.schedule(world.between(0ms, kFaults), fault);
          world.schedule(kFaults + time, [this] { calm_ = true; });
        }
        const Duration slowest = world.between(20ms, 150ms);
        while (!met_ && host.now() < 60s) {
          step(group, window, x, heals);
          note(slot, x[0]);
          compute(group, host, world.between(1ms, slowest));
        }
        EXPECT_EQ(std::ranges::count(x, x[0]), size_) << "a write was read half-written";
        if (group.size() == peers && window.lost().empty()) add_up(group, window, x);
      });
    }
    run();
    for (const auto& [slot, error] : errors) {
      EXPECT_TRUE(victims.contains(slot)) << "slot " << slot << ": " << error;
    }
  }

  void expect_true_mean() const {
    const double mean = (peers - 1) / 2.0;
    EXPECT_EQ(estimates.size(), peers);
    for (const auto& [slot, estimate] : estimates) EXPECT_NEAR(estimate, mean, 1e-6) << slot;
    EXPECT_NEAR(weight_, peers, 1e-9);
    EXPECT_NEAR(mass_, peers * mean, 1e-9);
  }

  const int peers;
  std::map<int, double> estimates;
  int removals = 0;

 private:
  static int peers_of(std::uint64_t seed) { return 3 + static_cast<int>(seed % 3); }

  void step(Group& group, Window& window, std::span<double> x, int heals) {
    try {
      window.push_sum(x, x);
      if (heals > 0 && (!window.lost().empty() || group.size() < heals)) group.heal();
    } catch (const Removed&) {
      ++removals;
      group.heal();
    }
  }

  void note(int slot, double estimate) {
    estimates[slot] = estimate;
    for (const int victim : victims) estimates.erase(victim);
    met_ |= calm_ && std::ranges::all_of(estimates, [&](const auto& one) {
              return std::abs(one.second - estimate) < 1e-9;
            });
  }

  void add_up(Group& group, Window& window, std::vector<double>& x) {
    window.flush();
    group.barrier();
    mass_ += x[0] * window.weight();
    window.collect(std::span{x});
    mass_ += x[0];
    weight_ += window.weight();
  }

  topology::Topology graph_;
  std::size_t size_;
  int opened_ = 0;
  bool calm_ = false;
  bool met_ = false;
  double mass_ = 0;
  double weight_ = 0;
};

topology::Topology directed(std::uint64_t seed) {
  return seed / 3 % 2 == 0 ? topology::ring({.directed = true}) : topology::exponential();
}

// Nobody can be dialed, so each link is a tunnel, which goes on where it stood.
TEST(SimulatedWindows, PushSumReachesTheTrueMeanThroughDelaysAndResetStreams) {
  for_each_seed(18, [](std::uint64_t seed) {
    PushSum peers(seed, directed(seed));
    std::list<Firewall> walls;
    peers.configure = [&](int slot, SessionOptions& options) {
      peers.host(slot).set_relay({options.invite->addresses, options.invite->fingerprint});
      walls.emplace_back(peers.host(slot), Firewall::Kind::refusing);
    };
    const auto reset = [&] {
      const Host& host = peers.host(peers.any_slot());
      const auto streams = static_cast<std::int64_t>(host.streams_to(peers.coordinator()));
      if (streams > 1)
        host.reset_stream_to(peers.coordinator(), peers.world.between(1, streams - 1));
    };
    peers.go(reset, 4, 0s);
    peers.expect_true_mean();
  });
}

TEST(SimulatedWindows, PushSumReachesTheTrueMeanThoughPeersAreRemovedAndComeBack) {
  int removals = 0;
  int runs = 0;
  for_each_seed(18, [&](std::uint64_t seed) {
    PushSum peers(seed, directed(seed));
    const auto harm = [&] {
      const int slot = peers.any_slot();
      peers.world.between(0, 1) == 0
          ? peers.host(slot).freeze(3s)
          : peers.host(slot).reset_streams_to(peers.host((slot + 1) % peers.peers));
    };
    peers.go(harm, 2, 6s, peers.peers);
    peers.expect_true_mean();
    removals += peers.removals;
    ++runs;
  });
  EXPECT_GE(removals, runs);
}

// A ring with no direction stays connected without one peer. The other needs heal().
TEST(SimulatedWindows, SurvivorsOfAKillAgree) {
  for_each_seed(12, [](std::uint64_t seed) {
    const bool heals = seed / 3 % 2 == 0;
    PushSum peers(seed, topology::ring({.directed = heals}));
    const int victim = peers.any_slot();
    peers.go([&] { peers.kill(victim, false); }, 1, 1s, heals ? 1 : 0);
    ASSERT_EQ(peers.estimates.size(), peers.peers - 1);
    for (const auto& [slot, estimate] : peers.estimates) {
      EXPECT_NEAR(estimate, peers.estimates.begin()->second, 1e-6) << slot;
      EXPECT_GE(estimate, 0);
      EXPECT_LE(estimate, peers.peers - 1);
    }
  });
}

// Counts, in `balance`, what it has accumulated and not collected.
void use_at_random(Group& group, Host& host, std::size_t size, std::int64_t& balance) {
  std::vector<std::int64_t> ones(size, 1);
  std::vector<std::int64_t> taken(size);
  const auto open = [&] { return group.window(std::span{ones}, topology::exponential(), true); };
  Window sums = group.atomic(open);
  Window latest = group.atomic(open);
  const auto step = [&](std::int64_t choice) {
    if (choice < 3) {
      sums.accumulate(std::span{ones});
      balance += std::ssize(sums.out_neighbors());
    } else if (choice == 3) {
      sums.collect(std::span{taken});
      EXPECT_EQ(std::ranges::count(taken, taken[0]), size);
      balance -= taken[0];
    }
    choice == 4 ? void(latest.get()) : latest.put(std::span{ones});
    if (choice == 5) sums.flush();
    if (!sums.lost().empty()) group.heal();
  };
  for (int i = 0; i < 20; ++i) {
    try {
      step(host.world().between(0, 5));
    } catch (const Removed&) {
      group.heal();
    }
    Cluster::compute(group, host, host.world().between(0ms, 100ms));
  }
  latest.close();
  group.atomic([&] {
    sums.flush();
    group.barrier();
  });
  sums.collect(std::span{taken});
  balance -= taken[0];
}

TEST(SimulatedWindows, UnderAnyFaultNoCallHangsAndNothingLandsTwice) {
  for_each_seed(40, [](std::uint64_t seed) {
    const int peers = 2 + static_cast<int>(seed % 4);
    Cluster cluster(seed, peers);
    const std::size_t size = seed % 16 == 0 ? 17'000 : 3;
    cluster.world.window = std::max<std::size_t>(cluster.world.window, 256 << 10);
    std::int64_t balance = 0;
    std::uint64_t first_view = 0;
    for (int slot = 0; slot < peers; ++slot) {
      cluster.start(slot, {}, [&](Group& group, Host& host) {
        // One that was lost while it connected comes too late to open the windows.
        if (first_view == 0) first_view = group.session().view().epoch;
        if (group.session().view().epoch == first_view) use_at_random(group, host, size, balance);
      });
    }
    cluster.inject_faults(3, 60 * peers * peers);
    cluster.run();
    EXPECT_GE(balance, 0);
    EXPECT_TRUE(balance == 0 || !cluster.victims.empty()) << balance;
    for (const auto& [slot, error] : cluster.errors) {
      EXPECT_TRUE(cluster.victims.contains(slot)) << "slot " << slot << ": " << error;
    }
  });
}

}  // namespace
}  // namespace libatoll::sim
