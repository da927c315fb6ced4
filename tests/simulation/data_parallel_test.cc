#include <gtest/gtest.h>

#include <algorithm>
#include <limits>

#include "atoll/data_parallel.h"
#include "kernels/device.h"
#include "simulation/cluster.h"

namespace libatoll::sim {
namespace {

using namespace std::chrono_literals;
using Values = std::vector<float>;

constexpr int kTotalSteps = 8;

// Each gradient is a multiple of 60, so that every mean among up to five peers is exact, and says
// who is in it.
float gradient_of(int slot, std::int64_t step) {
  return static_cast<float>((60 << slot) * (step + 1));
}

// A model of two tensors and a buffer, with the sum of all means as its optimizer's state.
class Replicas {
 public:
  struct Plan {
    int quits_at = -1;
    int poisoned_at = -1;
    Duration longest_step = 30ms;
  };

  Replicas(Cluster& cluster, std::size_t size) : cluster_(cluster), size_(size) {}

  void start(int slot, Duration delay, Plan plan) {
    cluster_.start(slot, delay, [=, this](Group& group, Host& host) { train(group, host, plan); });
  }

  void check() const {
    for (const auto& [number, states] : states_)
      ASSERT_EQ(states.size(), 1) << "round " << number.second;
    ASSERT_LE(finals_.size(), 1) << "peers end with different models";
  }
  int finishers() const { return finishers_; }

 private:
  void train(Group& group, Host& host, Plan plan) {
    Values first(size_, static_cast<float>(group.slot()));
    Values second(3, first[0]);
    Values buffer(1);
    Values total(1);
    DataParallel run(
        group,
        Model{.tensors = {{"first", std::span{first}},
                          {"second", std::span{second}},
                          {"buffer", std::span{buffer}, Role::buffer}}},
        {.bucket_bytes = 8,
         .save = [&] { return ExtraState{"total", {std::span{total}}}; },
         .allocate = [&](const Arrival& state) { state.arrays[0].data = total.data(); }});
    if (run.finished()) return;
    for (const std::int64_t step : run.steps(kTotalSteps)) {
      if (step == plan.quits_at) break;
      const float own = gradient_of(group.slot(), step);
      Values large(size_, own);
      Values small(3, own);
      buffer[0] = own;
      if (step == plan.poisoned_at) large.back() = std::numeric_limits<float>::infinity();
      host.sleep(host.world().between(1ms, plan.longest_step));
      run.ready(0, {std::span{large}});
      run.ready(1, {std::span{small}});
      if (run.average().usable) {
        expect_mean(*run.last_round(), run.last_round()->number - 1,
                    {large.front(), large.back(), small[2], buffer[0]});
        for (float& value : first) value -= large[0];
        second[0] -= small[0];
        total[0] += large[0];
      }
      const Round round = *run.last_round();
      const bool counted = std::ranges::count(round.contributors, group.name()) > 0;
      if (counted || !cluster_.victims.contains(group.slot())) {
        EXPECT_EQ(counted, step != plan.poisoned_at);
        EXPECT_EQ(round.number, step + 1) << "a step was lost, or taken twice";
      }
      run.step();
      states_[{round.generation, round.number}].insert(
          {first.back(), second[0], buffer[0], total[0]});
    }
    run.finish();
    if (!run.finished()) return;
    finals_.insert({first.back(), second[0], buffer[0], total[0]});
    ++finishers_;
  }

  static void expect_mean(const Round& round, std::int64_t step, const Values& means) {
    float sum = 0;
    for (const std::string& name : round.contributors) sum += gradient_of(name[1] - '0', step);
    for (const float mean : means)
      EXPECT_EQ(mean, sum / static_cast<float>(round.contributors.size()));
  }

  Cluster& cluster_;
  std::size_t size_;
  std::map<std::pair<std::int64_t, std::int64_t>, std::set<Values>> states_;
  std::set<Values> finals_;
  int finishers_ = 0;
};

TEST(SimulatedDataParallel, EveryStepCommitsOnAllSurvivorsWithTheirOwnGradientsInIt) {
  for_each_seed(400, [](std::uint64_t seed) {
    const int founders = 1 + static_cast<int>(seed % 4);
    Cluster cluster(seed, founders, 1);
    World& world = cluster.world;
    const bool large = world.between(0, 7) == 0;
    if (large) world.window = std::max<std::size_t>(world.window, 64 << 10);
    Replicas training(cluster, large ? 70'000 : world.between(1, 300));
    for (int slot = 0; slot <= founders; ++slot) {
      const auto sometime = [&] { return static_cast<int>(world.between(0, 4 * kTotalSteps)); };
      const Duration delay =
          slot == founders ? world.between(0ms, 40 * world.latency + 150ms) : 0ms;
      training.start(
          slot, delay,
          {slot > 0 ? sometime() : -1, slot == 1 ? sometime() : -1, seed % 3 == 0 ? 30ms : 1500ms});
    }
    cluster.inject_faults(3, 40 * founders * (founders + 2));
    cluster.run();
    training.check();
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
    EXPECT_TRUE(training.finishers() > 0 || cluster.victims.contains(0));
  });
}

TEST(SimulatedDataParallel, ACalmStepNeedsNoAttempt) {
  Cluster cluster(1, 3);
  cluster.world.latency = 40ms;
  for (int slot = 0; slot < 3; ++slot) {
    cluster.start(slot, {}, [&](Group& group, Host& host) {
      Values parameters(10);
      DataParallel run(group, std::span{parameters});
      Duration start{};
      for (const std::int64_t step : run.steps(12)) {
        if (step == 2) start = host.now();
        run.average(std::span{parameters});
        run.step();
      }
      // One hop among the peers, one to the coordinator and one back; an attempt takes three more.
      // Each takes from one latency to two.
      EXPECT_LT((host.now() - start) / 10, 6 * cluster.world.latency);
    });
  }
  cluster.run();
  EXPECT_TRUE(cluster.errors.empty());
}

TEST(SimulatedDataParallel, GpuGradientsAreCheckedAndAveragedWithThoseOfACpu) {
  Cluster cluster(0, 3);
  cluster.world.window = 1 << 20;
  for (int slot = 0; slot < 3; ++slot) {
    cluster.start(slot, {}, [](Group& group, Host& host) {
      const Place place{group.slot() == 1 ? -1 : 0, &host};
      Values values(600'001);
      const auto bytes = std::as_writable_bytes(std::span{values});
      const kernels::Buffer memory = kernels::allocate_scratch(place, bytes.size());
      const TensorView view(memory.get(), DType::float32, {std::ssize(values)}, place);
      int side_stream = 0;
      const kernels::Buffer model = kernels::allocate_scratch(place, bytes.size());
      kernels::copy(place, model.get(), bytes.data(), bytes.size());
      DataParallel run(group, TensorView{model.get(), view.dtype, view.shape, place},
                       {.stream = &side_stream});
      for (const std::int64_t step : run.steps(2)) {
        std::ranges::fill(values, gradient_of(group.slot(), step));
        if (step == 1 && group.slot() == 2) values[1234] = std::numeric_limits<float>::quiet_NaN();
        kernels::copy_async(place, memory.get(), bytes.data(), bytes.size());
        run.average(view);
        kernels::copy(place, bytes.data(), memory.get(), bytes.size());
        EXPECT_EQ(std::ranges::count(values, step == 0 ? 140 : 180), std::ssize(values));
        run.step();
      }
    });
  }
  cluster.run();
  EXPECT_TRUE(cluster.errors.empty()) << cluster.errors.begin()->second;
}

}  // namespace
}  // namespace libatoll::sim
