#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "atoll/diloco.h"
#include "group/session.h"
#include "simulation/cluster.h"

namespace libatoll::sim {
namespace {

using namespace std::chrono_literals;

// Peers that stream with plain averaging, so that each round must move one fragment of the shared
// model by the mean of the updates that its contributors last made.
class Streaming {
 public:
  Streaming(Cluster& cluster, std::size_t size, DiLoCoOptions options)
      : cluster_(cluster), size_(size), options_(std::move(options)) {
    options_.outer_lr = 1;
    options_.outer_momentum = 0;
    options_.compression = Compression::none;
    cluster.on_store = std::bind_front(&Streaming::audit_commit, this);
  }

  void start(int slot, Duration delay, Duration step, std::int64_t quits_at = -1,
             std::int64_t stops_at = -1) {
    cluster_.start(slot, delay, [=, this](Group& group, Host& host) {
      std::vector<float> x(size_, static_cast<float>(slot));
      DiLoCoOptions options = options_;
      options.transform = [&](std::span<float> update) {
        if (!host.crashed()) offered_[group.name()] = {{update.begin(), update.end()}};
      };
      options.on_round = [&](DiLoCo& run) { run.shared([&] { audit_peer(run, x); }); };
      DiLoCo run(group, std::span{x}, options);
      if (run.finished()) return;
      for (const std::int64_t number : run.steps(total_steps)) {
        if (number == quits_at) break;
        if (number == stops_at) run.stop();
        Cluster::compute(group, host, host.world().between(step / 4, step));
        for (std::size_t i = 0; i < size_; ++i)
          x[i] += static_cast<float>((slot + 1) * (i % 7 + 1));
        run.step();
        // There is no communication thread here, so a round runs when the session is next taken.
        if (host.world().between(0, 3) > 0) Session::Turn{group.session()};
      }
      run.finish();
      if (run.finished()) finals[slot] = x;
    });
  }

  std::int64_t total_steps = 20;
  std::map<int, std::vector<float>> finals;
  int audited = 0;

 private:
  using Key = std::pair<std::int64_t, std::int64_t>;  // A generation, and a round.
  struct Offer {
    std::vector<float> update;
    std::int64_t used_in = -1;  // A generation. The next one has lost that round.
  };

  void audit_commit(const coordinator::Ledger& ledger) {
    if (ledger.runs.empty()) return;
    const coordinator::Commit& commit = ledger.runs[0].last;
    if (!commit.counted || commit.epoch == 0 || std::exchange(epoch_, commit.epoch) == commit.epoch)
      return;
    std::vector<double>& mean = means_[{commit.generation, commit.record.number}];
    const auto count = static_cast<double>(commit.record.contributors.size());
    for (const std::string& name : commit.record.contributors) {
      auto& [update, used_in] = offered_.at(name);
      ASSERT_LT(std::exchange(used_in, commit.generation), commit.generation)
          << name << "'s update counts again in round " << commit.record.number;
      mean.resize(update.size());
      for (std::size_t i = 0; i < mean.size(); ++i) mean[i] += update[i] / count;
    }
  }

  void audit_peer(DiLoCo& run, const std::vector<float>& shared) {
    const Key key{run.last_round()->generation, run.last_round()->number};
    ASSERT_EQ(shared, states_.try_emplace(key, shared).first->second) << "round " << key.second;
    const auto before = states_.find({key.first, key.second - 1});
    if (before == states_.end()) return;
    const auto fragments = static_cast<std::size_t>(options_.fragments);
    const std::size_t first =
        (size_ + 127) / 128 * ((key.second - 1) % fragments) / fragments * 128;
    const std::vector<double>& mean = means_.at(key);
    for (std::size_t i = 0; i < size_; ++i) {
      const double update = i >= first && i - first < mean.size() ? mean[i - first] : 0;
      ASSERT_NEAR(shared[i], before->second[i] - update, 1e-2) << i << " in round " << key.second;
    }
    ++audited;
  }

  Cluster& cluster_;
  std::size_t size_;
  DiLoCoOptions options_;
  coordinator::Epoch epoch_ = 0;
  std::map<std::string, Offer> offered_;
  std::map<Key, std::vector<double>> means_;
  std::map<Key, std::vector<float>> states_;
};

void stream_through_faults(std::uint64_t seed) {
  const int founders = 1 + static_cast<int>(seed % 4);
  const int latecomers = static_cast<int>(seed / 4 % 3);
  Cluster cluster(seed, founders, latecomers);
  cluster.restarts = true;
  World& world = cluster.world;
  const bool large = world.between(0, 14) == 0;
  if (large) world.window = std::max<std::size_t>(world.window, 64 << 10);
  const Duration step = world.between(0, 1) == 0 ? 30ms : 600ms;
  DiLoCoOptions options{.sync_every = 7, .grace = Grace::none(), .fragments = world.between(1, 3)};
  options.overlap = world.between(0, 2);
  if (world.between(0, 3) == 0) options.sync_every = 5 * step;
  if (world.between(0, 1) == 0) options.grace = world.between(0ms, 1000ms);
  Streaming streaming(cluster, large ? 70'000 : world.between(1, 1000), options);

  const auto rarely = [&] { return world.between(0, 7) == 0 ? world.between(0, 20) : -1; };
  for (int slot = 0; slot < founders + latecomers; ++slot) {
    const Duration delay = world.between(0ms, slot < founders ? 50ms : 1500ms);
    streaming.start(slot, delay, step, rarely(), slot > 0 ? rarely() : -1);
  }
  const bool calm = seed % 5 == 0;
  if (!calm) cluster.inject_faults(4, 60 * founders * (founders + 2));
  cluster.run();

  for (const auto& [slot, x] : streaming.finals)
    EXPECT_EQ(x, streaming.finals.begin()->second) << "slot " << slot;
  for (const auto& [slot, error] : cluster.errors) {
    const auto says = [&error = error](const char* text) {
      return error.find(text) != std::string::npos;
    };
    EXPECT_TRUE(cluster.host(slot).crashed() || says("that holds its model") ||
                (!calm && (says("the link between") || says("ahead of the run"))))
        << "slot " << slot << ": " << error;
  }
}

TEST(SimulatedStreaming, EachUpdateAppliesOnceAndAllEndWithTheSameBits) {
  for_each_seed(400, stream_through_faults);
}

TEST(SimulatedStreaming, APeerThatComesAtTheEndWaitsForTheOthersLastFragments) {
  stream_through_faults(2519);
}

// Each round opens as the last one lands, and the state takes several of them to arrive.
TEST(SimulatedStreaming, ANewcomerGetsInBetweenRoundsThatLeaveNoGap) {
  for_each_seed(4, [](std::uint64_t seed) {
    Cluster cluster(seed, 2, 1);
    cluster.world.bytes_per_second = 3e5;
    cluster.world.window = 64 << 10;
    Streaming streaming(cluster, 200'000, {.sync_every = 16, .fragments = 8, .overlap = 2});
    streaming.total_steps = 60;
    for (int slot = 0; slot < 3; ++slot) streaming.start(slot, slot < 2 ? 0s : 5s, 1s);
    cluster.run();
    EXPECT_EQ(cluster.errors, (std::map<int, std::string>{}));
    EXPECT_EQ(streaming.finals.size(), 3);
    EXPECT_GT(streaming.audited, 2 * 36 + 8);
  });
}

}  // namespace
}  // namespace libatoll::sim
