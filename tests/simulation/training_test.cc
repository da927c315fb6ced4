#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "atoll/diloco.h"
#include "simulation/cluster.h"

namespace libatoll::sim {
namespace {

using namespace std::chrono_literals;

constexpr int kSyncEvery = 3;
constexpr int kTotalSteps = 14;
constexpr int kWarmup = 1;

// A step moves each parameter by an amount of the peer's own, so the test can tell from a round's
// result exactly whose work is in it.
float push(int slot, std::size_t i) { return static_cast<float>((slot + 1) * (i % 7 + 1)) / 64; }

// Trains, and keeps what each peer saw of each round.
class Training {
 public:
  Training(Cluster& cluster, std::size_t size, Compression compression)
      : cluster_(cluster), size_(size), compression_(compression) {}

  struct Plan {
    int quits_at = -1;
    int poisoned_at = -1;
  };

  void start(int slot, Duration delay, Plan plan) {
    cluster_.start(slot, delay, [=, this](Group& group, Host& host) { train(group, host, plan); });
  }

  // Promises 1 and 4: one history, with the same finite bits on all who saw it. Promise 3: the work
  // of a peer that no fault touched is in the round that it was brought to.
  void check() const {
    for (const auto& [number, seen] : rounds_) {
      const Seen& first = seen.begin()->second;
      for (const auto& [slot, one] : seen) {
        ASSERT_EQ(one.parameters, first.parameters) << "round " << number << ", slot " << slot;
        ASSERT_EQ(one.fingerprint, first.fingerprint) << "round " << number << ", slot " << slot;
        ASSERT_EQ(one.round.contributors, first.round.contributors);
        ASSERT_TRUE(std::ranges::all_of(one.parameters, [](float x) { return std::isfinite(x); }));
        const std::string name = Cluster::name_of(slot);
        ASSERT_EQ(std::ranges::count(one.round.contributors, name), one.steps > 0 && !one.poisoned);
        ASSERT_EQ(one.round.rejected.contains(name), one.poisoned);
      }
      ASSERT_LE(std::ranges::count_if(seen, [](auto& one) { return one.second.leader; }), 1);
    }
    for (const auto& [slot, parameters] : finals_) {
      ASSERT_EQ(parameters, finals_.begin()->second) << "slot " << slot << " ends with other bits";
    }
    check_arithmetic();
  }

  std::size_t finishers() const { return finals_.size(); }

 private:
  struct Seen {
    std::vector<float> parameters;
    std::uint64_t fingerprint;
    Round round;
    int steps;
    bool poisoned;
    bool leader;
  };

  void train(Group& group, Host& host, Plan plan) {
    const int slot = group.slot();
    std::vector<float> parameters(size_, static_cast<float>(slot));
    int steps = 0;
    bool poisoned = false;
    std::int64_t last = 0;
    const auto on_round = [&](DiLoCo& run) {
      last = run.last_round()->number;
      rounds_[last][slot] = {parameters,
                             run.fingerprint(),
                             *run.last_round(),
                             std::exchange(steps, 0),
                             std::exchange(poisoned, false),
                             run.is_leader()};
    };
    DiLoCo run(group, std::span{parameters},
               {.sync_every = kSyncEvery,
                .outer_warmup = kWarmup,
                .compression = compression_,
                .on_round = on_round});
    if (run.finished()) return;
    if (run.step_count() == 0 && last == 0) start_ = parameters[0];
    last = std::max(last, cluster_.server().ledger().runs.at(0).round);
    for (const std::int64_t step : run.steps(kTotalSteps)) {
      if (step == plan.quits_at) break;
      host.sleep(host.world().between(1ms, 30ms));
      for (std::size_t i = 0; i < size_; ++i) parameters[i] += push(slot, i);
      if (step == plan.poisoned_at) {
        parameters[host.world().between(0, std::ssize(parameters) - 1)] =
            std::numeric_limits<float>::quiet_NaN();
        poisoned = true;
      }
      brought_[last + 1][Cluster::name_of(slot)] = {slot, ++steps};
      run.step();
    }
    run.finish();
    if (run.finished()) finals_[slot] = parameters;
  }

  // Follows the last parameter through the formulas, from whose work each round says that it holds.
  void check_arithmetic() const {
    double shared = start_;
    double momentum = 0;
    for (std::int64_t expected = 1; const auto& [number, seen] : rounds_) {
      if (number != expected++) return;  // All who saw a round were lost before they could say.
      const Seen& first = seen.begin()->second;
      double update = 0;
      bool full = false;
      for (const std::string& name : first.round.contributors) {
        const auto [slot, steps] = brought_.at(number).at(name);
        update -= steps * double{push(slot, size_ - 1)} /
                  static_cast<double>(first.round.contributors.size());
        full |= steps == kSyncEvery;
      }
      if (full && number > kWarmup) {
        momentum = 0.9 * momentum + update;
        update = 0.7 * (update + 0.9 * momentum);
      }
      shared -= update;
      ASSERT_NEAR(first.parameters.back(), shared, compression_ == Compression::none ? 1e-4 : 0.1)
          << "round " << number;
    }
  }

  Cluster& cluster_;
  std::size_t size_;
  Compression compression_;
  float start_ = 0;
  std::map<std::int64_t, std::map<int, Seen>> rounds_;
  std::map<std::int64_t, std::map<std::string, std::pair<int, int>>> brought_;
  std::map<int, std::vector<float>> finals_;
};

std::uint64_t train_through_faults(std::uint64_t seed) {
  const int founders = 1 + static_cast<int>(seed % 5);
  const int latecomers = static_cast<int>(seed / 5 % 3);
  Cluster cluster(seed, founders, latecomers);
  World& world = cluster.world;
  const bool large = world.between(0, 9) == 0;
  Training training(cluster, large ? 150'000 : world.between(1, 2000),
                    static_cast<Compression>(world.between(0, 3)));
  if (large) world.window = std::max<std::size_t>(world.window, 64 << 10);

  const auto rarely = [&] {
    return world.between(0, 5) == 0 ? static_cast<int>(world.between(0, kTotalSteps)) : -1;
  };
  for (int slot = 0; slot < founders + latecomers; ++slot) {
    training.start(slot, world.between(0ms, slot < founders ? 50ms : 1500ms), {rarely(), rarely()});
  }
  cluster.inject_faults(3, 25 * founders * (founders + 2));
  cluster.run();

  training.check();
  // Promise 2, and more: a peer that no fault touched fails only if the run's model is gone.
  for (const auto& [slot, error] : cluster.errors) {
    const bool model_gone = error.find("that holds its model") != std::string::npos ||
                            error.find("that held the run's model") != std::string::npos;
    EXPECT_TRUE(cluster.victims.contains(slot) || model_gone) << "slot " << slot << ": " << error;
  }
  return world.trace();
}

TEST(SimulatedTraining, KeepsItsPromisesThroughRandomFaults) {
  for_each_seed(600, train_through_faults);
}

TEST(SimulatedTraining, OneSeedGivesOneHistory) {
  EXPECT_EQ(train_through_faults(13), train_through_faults(13));
  EXPECT_NE(train_through_faults(13), train_through_faults(28));
}

TEST(SimulatedTraining, SurvivorsFinishPromptlyWhereverAKillLands) {
  const auto train = [](std::int64_t kill_at) {
    Cluster cluster(1, 3);
    cluster.world.latency = 1ms;
    Training training(cluster, 1000, Compression::int8);
    for (int slot = 0; slot < 3; ++slot) training.start(slot, {}, {});
    const int victim = static_cast<int>(kill_at % 3);
    cluster.world.after_writes(kill_at, [&] { cluster.host(victim).crash(); });
    Duration last_survivor{};
    cluster.on_exit = [&](int slot) {
      last_survivor = slot == victim ? last_survivor : cluster.world.now();
    };
    cluster.run();
    training.check();
    cluster.errors.erase(victim);
    EXPECT_EQ(cluster.errors, (std::map<int, std::string>{})) << "killed at write " << kill_at;
    EXPECT_GE(training.finishers(), 2);
    EXPECT_LT(net::seconds(last_survivor), 1.0) << "killed at write " << kill_at;
    return cluster.world.writes();
  };
  const std::int64_t writes = train(1'000'000);
  ASSERT_GT(writes, 100);
  for (std::int64_t kill_at = 10; kill_at < writes && !HasFailure(); ++kill_at) train(kill_at);
}

TEST(SimulatedTraining, SixtyFourPeersAgree) {
  Cluster cluster(2, 64);
  Training training(cluster, 500, Compression::none);
  for (int slot = 0; slot < 64; ++slot) training.start(slot, {}, {});
  cluster.run();
  training.check();
  EXPECT_EQ(training.finishers(), 64);
}

TEST(SimulatedTraining, ALostCoordinatorIsANamedErrorOnEveryPeer) {
  for_each_seed(60, [](std::uint64_t seed) {
    Cluster cluster(seed, 3);
    Training training(cluster, 100, Compression::none);
    for (int slot = 0; slot < 3; ++slot) training.start(slot, {}, {});
    cluster.world.after_writes(cluster.world.between(1, 60), [&] {
      seed % 2 == 0 ? cluster.coordinator().crash() : cluster.coordinator().freeze(1h);
    });
    cluster.run(60s);
    training.check();
    ASSERT_EQ(cluster.errors.size(), 3);
    for (const auto& [slot, error] : cluster.errors) {
      EXPECT_NE(error.find("the coordinator"), std::string::npos) << error;
    }
  });
}

TEST(SimulatedTraining, NoRoundIsAnnouncedThatWasNotStored) {
  Cluster cluster(3, 2);
  std::int64_t announced = 0;
  for (int slot = 0; slot < 2; ++slot) {
    cluster.start(slot, {}, [&](Group& group, Host&) {
      std::vector<float> parameters(10);
      DiLoCo run(group, std::span{parameters}, {.sync_every = 1});
      for (const std::int64_t step : run.steps(5)) {
        cluster.world.disk_full = step >= 2;
        run.step();
        announced = run.last_round()->number;
      }
    });
  }
  cluster.run();
  EXPECT_EQ(
      announced,
      coordinator::DirectoryStore(cluster.coordinator(), "run").load_ledger()->runs.at(0).round);
  ASSERT_EQ(cluster.errors.size(), 2);
  EXPECT_NE(cluster.errors[0].find("No space left"), std::string::npos) << cluster.errors[0];
}

}  // namespace
}  // namespace libatoll::sim
