#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "atoll/diloco.h"
#include "simulation/cluster.h"

namespace libatoll::sim {
namespace {

using namespace std::chrono_literals;

// Honest peers walk towards zero. The last guest leaps away from it, so one accepted update of its
// own would show for good.
TEST(SimulatedGuests, NoFaultLetsABadUpdateInOrSplitsTheModel) {
  for_each_seed(150, [](std::uint64_t seed) {
    const int owners = 1 + static_cast<int>(seed % 4);
    const bool zeno = owners < 3 || seed % 8 < 4;
    const int guests = zeno ? 3 : 2;
    Cluster cluster(seed, owners, 0, Cluster::kSilence, guests);
    World& world = cluster.world;
    const std::size_t size = world.between(0, 9) == 0 ? 70'000 : world.between(1, 500);
    world.window = std::max<std::size_t>(world.window, size);
    const Duration step = world.between(0, 1) == 0 ? 30ms : 600ms;

    std::map<std::pair<std::int64_t, std::int64_t>, std::set<std::uint64_t>> states;
    std::set<std::vector<float>> finals;
    int with_guests = 0;
    for (int slot = 0; slot < owners + guests; ++slot) {
      cluster.start(slot, {}, [&, slot](Group& group, Host& host) {
        std::vector<float> x(size, 8);
        DiLoCoOptions options{.sync_every = 3, .outer_lr = 1, .outer_momentum = 0};
        options.defense.rule = zeno ? robust::Rule{robust::Zeno{}} : robust::Median{};
        if (zeno) options.defense.validation.loss = [&] { return x.back() * x.back(); };
        options.on_round = [&](DiLoCo& run) {
          const Round round = *run.last_round();
          states[{round.generation, round.number}].insert(run.fingerprint());
          EXPECT_LE(std::abs(x.back()), 8);
          with_guests +=
              static_cast<int>(std::ranges::count(round.contributors, Cluster::name_of(owners)));
        };
        DiLoCo run(group, std::span{x}, options);
        if (run.finished()) return;
        for ([[maybe_unused]] const std::int64_t number : run.steps(17)) {
          Cluster::compute(group, host, world.between(step / 2, step));
          for (float& value : x) value *= slot == owners + guests - 1 ? 30.0F : 0.95F;
          run.step();
        }
        run.finish();
        if (run.finished() && !cluster.victims.contains(slot) && slot < owners) finals.insert(x);
      });
    }
    const bool calm = seed % 5 == 0;
    if (!calm) cluster.inject_faults(3, 40 * (owners + guests) * (owners + 2));
    cluster.run();

    for (const auto& [round, seen] : states) EXPECT_EQ(seen.size(), 1) << "round " << round.second;
    EXPECT_LE(finals.size(), 1);
    EXPECT_TRUE(!calm || (with_guests == 6 * (owners + guests) && cluster.errors.empty()));
    for (const auto& [slot, error] : cluster.errors)
      EXPECT_TRUE(slot >= owners || !cluster.victims.empty()) << "slot " << slot << ": " << error;
  });
}

}  // namespace
}  // namespace libatoll::sim
