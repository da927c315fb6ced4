#include "simulation/training.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/hash.h"

namespace libatoll::sim {
namespace {

constexpr int kWarmup = 1;

float push(int slot, std::size_t i) {
  return static_cast<float>((slot % 8 + 1) * (i % 7 + 1)) / 64;
}

}  // namespace

Training::Training(Cluster& cluster, std::size_t size, Compression compression)
    : cluster_(cluster), size_(size), compression_(compression) {
  cluster.on_store = std::bind_front(&Training::audit_commit, this);
}

void Training::start(int slot, Duration delay, Plan plan) {
  cluster_.start(slot, delay, [=, this](Group& group, Host& host) { train(group, host, plan); });
}

// There is one history, and each update in it was made from the state that it is applied to.
void Training::audit_commit(const coordinator::Ledger& ledger) {
  if (ledger.runs.empty() || !ledger.runs[0].last.counted) return;
  const coordinator::Commit& commit = ledger.runs[0].last;
  if (commit.epoch == 0 || std::exchange(audited_, commit.epoch) == commit.epoch) return;
  const Key key{commit.record.number, commit.generation};
  ASSERT_FALSE(history_.contains(key)) << "round " << key.first << " was committed twice";
  ASSERT_TRUE(key.second > last_.second || key.first == last_.first + 1) << "round " << key.first;
  last_ = key;
  commits.push_back(cluster_.world.now());

  // After a rollback the round before may be of any earlier generation.
  const std::vector<std::string>& names = commit.record.contributors;
  std::optional<State> state;
  for (auto one = history_.lower_bound({key.first - 1, 0});
       one != history_.end() && one->first.first < key.first; ++one) {
    if (!state || names.empty() ||
        std::abs(one->second.shared - work_[names[0]].from) <=
            tolerance() * (1 + std::abs(one->second.shared))) {
      state = {one->second.shared, one->second.momentum};
    }
  }
  if (!state) {
    if (names.empty()) return;
    state = {work_[names[0]].from};
  }

  double update = 0;
  bool full = false;
  for (const std::string& name : names) {
    const Work& work = work_[name];
    ASSERT_NEAR(work.from, state->shared, tolerance() * (1 + std::abs(state->shared)))
        << name << "'s update in round " << key.first << " is stale";
    update -= work.steps * double{push(work.slot, size_ - 1)} / static_cast<double>(names.size());
    full |= work.steps == kSyncEvery;
  }
  if (full && key.first > kWarmup) {
    state->momentum = 0.9 * state->momentum + update;
    update = 0.7 * (update + 0.9 * state->momentum);
  }
  state->shared -= update;
  state->contributors = names;
  history_[key] = *state;
}

// All who see a round hold the same finite bits, which are those of the formulas. The work of a
// peer that no fault touched is in the round that it was brought to.
void Training::audit_peer(DiLoCo& run, const std::vector<float>& parameters, const Work& work) {
  const Round round = *run.last_round();
  SCOPED_TRACE(testing::Message() << "round " << round.number << ", slot " << work.slot);
  ASSERT_LE(Key(round.generation, round.number), Key(last_.second, last_.first)) << "not stored";
  ASSERT_TRUE(std::ranges::all_of(parameters, [](float x) { return std::isfinite(x); }));
  if (!cluster_.victims.contains(work.slot)) {
    const std::string name = Cluster::name_of(work.slot);
    ASSERT_EQ(std::ranges::count(round.contributors, name), work.steps > 0 && !work.poisoned);
    ASSERT_EQ(round.rejected.contains(name), work.poisoned);
  }
  const auto found = history_.find({round.number, round.generation});
  if (found == history_.end()) return;  // No round has had an update yet.
  State& state = found->second;
  const std::uint64_t bits = hash(std::as_bytes(std::span{parameters}), run.fingerprint());
  ASSERT_EQ(bits, state.bits.value_or(bits));
  state.bits = bits;
  ASSERT_EQ(round.contributors, state.contributors);
  ASSERT_NEAR(parameters.back(), state.shared, tolerance() * (1 + std::abs(state.shared)));
  ASSERT_LE(state.leaders += run.is_leader() ? 1 : 0, 1);
}

void Training::train(Group& group, Host& host, const Plan& plan) {
  World& world = host.world();
  const int slot = group.slot();
  std::vector<float> parameters(size_, static_cast<float>(slot % 8));
  Work work{.slot = slot};
  const auto start_afresh = [&] { work = {slot, parameters.back()}; };
  DiLoCoOptions options{.sync_every = kSyncEvery,
                        .outer_warmup = kWarmup,
                        .compression = compression_,
                        .on_round =
                            [&](DiLoCo& run) {
                              audit_peer(run, parameters, work);
                              start_afresh();
                            },
                        .grace = grace};
  configure(slot, options);
  DiLoCo run(group, std::span{parameters}, options);
  if (run.finished()) return;
  start_afresh();
  for (const std::int64_t step : run.steps(total_steps)) {
    if (step == plan.quits_at) break;
    if (step == plan.stops_at) run.stop();
    const Duration stall = step == plan.stalls_at ? std::chrono::seconds(8) : Duration{};
    Cluster::compute(group, host, stall + world.between(plan.longest_step / 4, plan.longest_step));
    for (std::size_t i = 0; i < size_; ++i) parameters[i] += push(slot, i);
    if (step == plan.poisoned_at) {
      parameters[world.between(0, std::ssize(parameters) - 1)] =
          std::numeric_limits<float>::quiet_NaN();
      work.poisoned = true;
    }
    ++work.steps;
    if (!host.crashed()) work_[group.name()] = work;
    const std::uint64_t before = run.fingerprint();
    run.step();
    // After a round that it missed, which may have left the model as it was.
    if (run.fingerprint() != before || parameters.back() == work.from) start_afresh();
  }
  run.finish();
  if (!run.finished()) return;
  if (!finals.empty()) {
    EXPECT_EQ(parameters, finals.begin()->second) << "slot " << slot << " ends with other bits";
  }
  finals[slot] = parameters;
}

}  // namespace libatoll::sim
