#include "atoll/gossip.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/device.h"
#include "simulation/cluster.h"

namespace libatoll::sim {
namespace {

using namespace std::chrono_literals;

constexpr int kGossipSteps = 12;

GossipOptions any_options(World& world) {
  GossipOptions options{.method = static_cast<GossipMethod>(world.between(0, 5))};
  const bool corrects = options.method == GossipMethod::exact_diffusion ||
                        options.method == GossipMethod::gradient_tracking;
  const std::array graphs{topology::one_peer(), topology::ring(), topology::star(),
                          topology::exponential()};
  options.topology = graphs.at(world.between(0, corrects ? 2 : 3));
  options.sync_every = world.between(1, 2);
  if (world.between(0, 3) == 0) options.average_every = world.between(1, 7);
  if (options.method == GossipMethod::push_sum) options.grace = Grace::none();
  return options;
}

// Every step adds one to the first value. Only the first adds to the last, and then the peer's
// slot.
struct Gossiper {
  void operator()(Group& group, Host& host) const {
    std::vector<float> values(size, group.slot() == 0 ? 0 : 100);
    Gossip run(group, std::span{values}, options);
    if (run.finished()) return;
    for (const std::int64_t step : run.steps(kGossipSteps)) {
      if (step == quits_at) break;
      Cluster::compute(group, host, host.world().between(1ms, longest_step));
      values.front() += 1;
      if (step == 0) values.back() += static_cast<float>(group.slot());
      if (step == poisoned_at) values[1] = std::numeric_limits<float>::quiet_NaN();
      run.step();
      const bool unchecked = step >= poisoned_at && step + 1 < poisoned_at + *options.sync_every;
      EXPECT_TRUE(unchecked || std::isfinite(values[1]));
    }
    run.finish();
    EXPECT_TRUE(std::isfinite(values[1]));
    if (run.finished()) finals->insert({values.front(), values.back()});
  }

  GossipOptions options;
  std::size_t size;
  Duration longest_step;
  std::set<std::array<float, 2>>* finals;
  std::int64_t quits_at = -1;
  std::int64_t poisoned_at = -1;
};

TEST(SimulatedGossip, KeepsTheTrueMeanUnderRandomDelays) {
  for_each_seed(100, [](std::uint64_t seed) {
    const int peers = 1 + static_cast<int>(seed % 6);
    Cluster cluster(seed, peers, 0, 60);
    World& world = cluster.world;
    const GossipOptions options = any_options(world);
    std::set<std::array<float, 2>> finals;
    const bool large = world.between(0, 9) == 0;
    if (large) world.window = std::max<std::size_t>(world.window, 64 << 10);
    for (int slot = 0; slot < peers; ++slot)
      cluster.start(slot, {},
                    Gossiper{options, large ? 70'000U : 3U, slot == 1 ? 300ms : 30ms, &finals});
    cluster.run();
    ASSERT_TRUE(cluster.errors.empty()) << cluster.errors.begin()->second;
    ASSERT_EQ(finals.size(), 1);
    // In push-sum, a round moves a slow peer's loop on.
    const auto [steps, mean] = *finals.begin();
    if (options.method != GossipMethod::push_sum || !options.average_every) {
      EXPECT_NEAR(steps, kGossipSteps, 1e-4);
    }
    EXPECT_NEAR(mean, (peers - 1) / 2.0, 1e-4);
  });
}

TEST(SimulatedGossip, NeverHangsAndEndsWithOneModelUnderAnyFault) {
  for_each_seed(300, [](std::uint64_t seed) {
    const int founders = 1 + static_cast<int>(seed % 5);
    Cluster cluster(seed, founders, 1);
    World& world = cluster.world;
    GossipOptions options = any_options(world);
    if (options.grace && seed % 2 == 0) options.grace = Grace::automatic();
    std::set<std::array<float, 2>> finals;
    const bool large = world.between(0, 15) == 0;
    if (large) world.window = std::max<std::size_t>(world.window, 64 << 10);
    for (int slot = 0; slot <= founders; ++slot) {
      const auto sometime = [&] { return world.between(0, 4 * kGossipSteps); };
      const Duration delay =
          slot == founders ? world.between(0ms, 40 * world.latency + 150ms) : 0ms;
      cluster.start(slot, delay,
                    Gossiper{options, large ? 70'000U : 3U, seed % 3 == 0 ? 30ms : 900ms, &finals,
                             slot > 0 ? sometime() : -1, slot == 1 ? sometime() : -1});
    }
    cluster.inject_faults(3, 40 * founders * (founders + 2));
    cluster.run();
    EXPECT_LE(finals.size(), 1) << "peers end with different models";
    EXPECT_TRUE(!finals.empty() || cluster.victims.contains(0));
    for (const auto& [slot, error] : cluster.errors) {
      // A newcomer may come a moment too late, or find that a fault took every holder of the model.
      const bool orphan = error.find("model") != std::string::npos &&
                          (!cluster.victims.empty() || slot == founders);
      const bool cut_off =
          cluster.victims.contains(slot) && (error.find("the link between") != std::string::npos ||
                                             error.find("ahead of the run") != std::string::npos);
      EXPECT_TRUE(cluster.host(slot).crashed() || orphan || cut_off)
          << "slot " << slot << ": " << error;
    }
  });
}

TEST(SimulatedGossip, StepsNeedNoCoordinator) {
  Cluster cluster(1, 4, 0, 60);
  cluster.world.latency = 1ms;
  for (int slot = 0; slot < 4; ++slot) {
    cluster.start(slot, {}, [&](Group& group, Host& host) {
      std::vector<float> values(10);
      Gossip run(group, std::span{values});
      Duration start{};
      for (const std::int64_t step : run.steps(100)) {
        if (step == 5) start = host.now();
        if (step == 5 && group.slot() == 0) cluster.restart_coordinator(30s);
        run.step();
      }
      EXPECT_LT(host.now() - start, 1s);
    });
  }
  cluster.run();
  EXPECT_TRUE(cluster.errors.empty());
}

TEST(SimulatedGossip, GpuAndCpuPeersMix) {
  Cluster cluster(0, 2);
  cluster.world.window = 1 << 20;
  for (int slot = 0; slot < 2; ++slot) {
    cluster.start(slot, {}, [](Group& group, Host& host) {
      const Place place{group.slot() - 1, &host};
      std::vector<float> values(70'001);
      const auto bytes = std::as_writable_bytes(std::span{values});
      const kernels::Buffer model = kernels::allocate_scratch(place, bytes.size());
      kernels::copy(place, model.get(), bytes.data(), bytes.size());
      Gossip run(group, TensorView{model.get(), DType::float32, {std::ssize(values)}, place},
                 {.method = GossipMethod::adapt_then_combine});
      for (const std::int64_t step : run.steps(3)) {
        for (float& value : values) value += static_cast<float>(2 * group.slot());
        kernels::copy_async(place, model.get(), bytes.data(), bytes.size());
        run.step();
        kernels::copy(place, bytes.data(), model.get(), bytes.size());
        EXPECT_EQ(std::ranges::count(values, static_cast<float>(step + 1)), std::ssize(values));
      }
    });
  }
  cluster.run();
  EXPECT_TRUE(cluster.errors.empty()) << cluster.errors.begin()->second;
}

}  // namespace
}  // namespace libatoll::sim
