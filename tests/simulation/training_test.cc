#include <gtest/gtest.h>

#include "simulation/disk.h"
#include "simulation/training.h"

namespace libatoll::sim {
namespace {

using namespace std::chrono_literals;

std::uint64_t train_through_faults(std::uint64_t seed) {
  const int founders = 1 + static_cast<int>(seed % 5);
  const int latecomers = static_cast<int>(seed / 5 % 3);
  Cluster cluster(seed, founders, latecomers);
  cluster.restarts = true;
  World& world = cluster.world;
  const bool large = world.between(0, 9) == 0;
  Training training(cluster, large ? 70'000 : world.between(1, 2000),
                    static_cast<Compression>(world.between(0, 3)));
  if (large) world.window = std::max<std::size_t>(world.window, 64 << 10);
  // A long run gives those who were removed the time to come back.
  const Duration step = world.between(0, 1) == 0 ? 30ms : 600ms;
  const bool timed = world.between(0, 1) == 0;
  if (timed) training.grace = world.between(0ms, 1000ms);

  // A slot's disk outlives its process.
  std::map<int, std::shared_ptr<Disk>> disks;
  const bool saves = world.between(0, 2) == 0;
  cluster.configure = [&](int slot, SessionOptions& options) {
    auto& disk = disks.try_emplace(slot, std::make_shared<Disk>(seed)).first->second;
    if (!disk->powered()) disk->reboot();
    if (world.between(0, 5) == 0) disk->lose_power_after(world.between(8, 60));
    options.files = disk;
  };
  training.configure = [&](int, DiLoCoOptions& options) {
    if (saves) options.checkpoint = {"saved", world.between(0, 1) * step * 5};
  };
  // At times all are killed at once.
  if (saves && seed % 2 == 0) {
    world.after_writes(world.between(1, 35 * founders * (founders + 2)), [&] {
      for (int slot = 0; slot < founders + latecomers; ++slot) cluster.kill(slot, true);
    });
  }

  const auto rarely = [&] {
    return world.between(0, 7) == 0 ? static_cast<int>(world.between(0, training.total_steps)) : -1;
  };
  for (int slot = 0; slot < founders + latecomers; ++slot) {
    const Training::Plan plan{rarely(), rarely(), rarely(), rarely(), step};
    if (timed && (plan.stalls_at >= 0 || step > 100ms)) cluster.victims.insert(slot);
    training.start(slot, world.between(0ms, slot < founders ? 50ms : 1500ms), plan);
  }
  cluster.inject_faults(4, 35 * founders * (founders + 2));
  cluster.run();

  // No peer hangs, and one that was not killed fails only for a reason that it names.
  for (const auto& [slot, error] : cluster.errors) {
    const auto says = [&error = error](const char* text) {
      return error.find(text) != std::string::npos;
    };
    const bool excused =
        cluster.host(slot).crashed() || says("that holds its model") ||
        (saves && !disks[slot]->powered()) ||
        (cluster.victims.contains(slot) &&
         (says("the link between") || says("ahead of the run") || says("in a row")));
    EXPECT_TRUE(excused) << "slot " << slot << ": " << error;
  }
  return world.trace();
}

TEST(SimulatedTraining, KeepsItsPromisesThroughRandomFaults) {
  for_each_seed(2000, train_through_faults);
}

// In this seed the only founder is cut off, others found the run anew, and it comes back.
TEST(SimulatedTraining, AFounderThatWasReplacedCostsItsSuccessorsNoWork) {
  train_through_faults(11275);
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
    cluster.errors.erase(victim);
    EXPECT_EQ(cluster.errors, (std::map<int, std::string>{})) << "killed at write " << kill_at;
    EXPECT_GE(training.finals.size(), 2);
    EXPECT_LT(net::seconds(last_survivor), 1.0) << "killed at write " << kill_at;
    return cluster.world.writes();
  };
  const std::int64_t writes = train(1'000'000);
  ASSERT_GT(writes, 100);
  for (std::int64_t kill_at = 10; kill_at < writes && !HasFailure(); ++kill_at) train(kill_at);
}

// The victim brings no update but combines a chunk, so its death may only make a round start again.
TEST(SimulatedTraining, TopkLosesNoFeedbackWhereverAKillLands) {
  const auto train = [](std::int64_t kill_at, std::int64_t& writes) {
    Cluster cluster(1, 3);
    cluster.world.latency = 1ms;
    std::map<int, std::vector<float>> finals;
    for (int slot = 0; slot < 3; ++slot) {
      cluster.start(slot, {}, [&, slot](Group& group, Host&) {
        std::vector<float> parameters(5000);
        DiLoCo run(group, std::span{parameters},
                   {.sync_every = 1,
                    .compression = Compression::topk,
                    .weight = slot == 0 ? 0.0 : 1.0,
                    .grace = Grace::none()});
        for (const std::int64_t step : run.steps(3)) {
          for (std::int64_t i = 0; float& x : parameters)
            x += static_cast<float>(++i * (7 + 2 * step + 10 * slot) % 1009 - 500);
          run.step();
        }
        run.finish();
        finals[slot] = parameters;
      });
    }
    cluster.world.after_writes(kill_at, [&] { cluster.host(0).crash(); });
    cluster.run();
    writes = cluster.world.writes();
    return std::array{finals[1], finals[2]};
  };
  std::int64_t writes = 0;
  const auto undisturbed = train(1'000'000, writes);
  ASSERT_EQ(undisturbed[0].size(), 5000);
  for (std::int64_t kill_at = 10, ignored = 0; kill_at < writes; ++kill_at)
    ASSERT_TRUE(train(kill_at, ignored) == undisturbed) << "killed at write " << kill_at;
}

// Its state takes several rounds to arrive. Had a round waited for that, it would show.
TEST(SimulatedTraining, ANewcomerCatchesUpWhileTheOthersTrain) {
  for_each_seed(8, [](std::uint64_t seed) {
    Cluster cluster(seed, 2, 1);
    cluster.world.bytes_per_second = 3e5;
    cluster.world.window = 64 << 10;
    Training training(cluster, 200'000, Compression::int8);
    training.total_steps = 36;
    training.start(0, {}, {.longest_step = 1s});
    training.start(1, {}, {.longest_step = 1s});
    training.start(2, 9s, {.longest_step = 1s});
    if (seed % 2 == 1) cluster.world.schedule(10s, [&] { cluster.kill(0, false); });
    cluster.run();
    EXPECT_TRUE(training.finals.contains(1) && training.finals.contains(2)) << cluster.errors[2];
    for (std::size_t i = 1; i < training.commits.size(); ++i)
      EXPECT_LT(net::seconds(training.commits[i] - training.commits[i - 1]), 4.5) << "round " << i;
  });
}

TEST(SimulatedTraining, ACoordinatorThatNeverReturnsIsANamedErrorOnEveryPeer) {
  for_each_seed(60, [](std::uint64_t seed) {
    Cluster cluster(seed, 3);
    Training training(cluster, 100, Compression::none);
    for (int slot = 0; slot < 3; ++slot) training.start(slot, {}, {});
    cluster.world.after_writes(cluster.world.between(1, 60), [&] {
      seed % 2 == 0 ? cluster.coordinator().crash() : cluster.coordinator().freeze(1h);
    });
    cluster.run(90s);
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
  EXPECT_EQ(announced, coordinator::Store(coordinator::folder_shelf(cluster.coordinator(), "run"))
                           .load_ledger()
                           ->runs.at(0)
                           .round);
  ASSERT_EQ(cluster.errors.size(), 2);
  EXPECT_NE(cluster.errors[0].find("No space left"), std::string::npos) << cluster.errors[0];
}

}  // namespace
}  // namespace libatoll::sim
