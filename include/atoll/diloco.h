#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>

#include "atoll/defense.h"
#include "atoll/island.h"
#include "atoll/run.h"

namespace libatoll {

class DiLoCo;
namespace training {
class Stepper;
}

/// How long a round waits for the rest once its quorum is ready, before it calls them in.
class Grace {
 public:
  /// The longer of the coordinator's silence and a quarter of the round's steps.
  static Grace automatic() { return {true, std::nullopt}; }
  /// Every live peer takes all its steps.
  static Grace none() { return {false, std::nullopt}; }
  template <class Rep, class Period>
  Grace(std::chrono::duration<Rep, Period> time)  // NOLINT(*-explicit-*)
      : seconds_(std::chrono::duration<double>(time).count()) {}

  bool limited() const { return limited_; }
  const std::optional<double>& seconds() const { return seconds_; }

 private:
  Grace(bool limited, std::optional<double> seconds) : limited_(limited), seconds_(seconds) {}

  bool limited_ = true;
  std::optional<double> seconds_;
};

/// How long peers train between two syncs: so many steps, or as many as each can take in a time.
class Period {
 public:
  Period(std::int64_t steps) : steps_(steps) {}  // NOLINT(*-explicit-*)
  template <class Rep, class Unit>
  Period(std::chrono::duration<Rep, Unit> time)  // NOLINT(*-explicit-*)
      : seconds_(std::chrono::duration<double>(time).count()) {}

  /// 0 if it is a time.
  std::int64_t steps() const { return steps_; }
  const std::optional<double>& seconds() const { return seconds_; }

 private:
  std::int64_t steps_ = 0;
  std::optional<double> seconds_;
};

/// All owners must agree on the first five, the quorum, the grace, the defense, the fragments and
/// the overlap. A guest takes those from the run.
struct DiLoCoOptions {
  Period sync_every = 100;
  double outer_lr = 0.7;
  double outer_momentum = 0.9;
  /// Rounds of plain averaging first. By default, those that cover the first 300 steps.
  std::optional<std::int64_t> outer_warmup;
  Compression compression = Compression::int8;
  double weight = 1;
  std::function<void(DiLoCo&)> on_round;
  /// Whether a GPU model's shared copy and momentum live in pinned host memory. By default they do
  /// unless the GPU has ample room for them.
  std::optional<bool> offload;
  /// How many peers must be ready for the grace to start. By default half, rounded up.
  std::optional<int> quorum;
  Grace grace = Grace::automatic();
  CheckpointOptions checkpoint;
  DefenseOptions defense;
  Transform transform;
  /// Each round syncs the next of so many parts of the model, so each is synced every `sync_every`.
  std::int64_t fragments = 1;
  /// So many steps run while a round does. Its result is then averaged with where they led.
  std::int64_t overlap = 0;
  /// Makes the model one rank's share of an island's. A tensor that `shards` does not name is
  /// whole, and the same on all ranks. The other options are the first rank's, but for the
  /// callbacks.
  std::optional<Island> island;
  std::map<std::string, Shard> shards;
};

/// DiLoCo (Douillard et al., arXiv 2311.08105): every peer takes `sync_every` steps of its own, and
/// then all apply one outer step on their mean update.
class DiLoCo final : public Run {
 public:
  /// Waits for the other founders, or for the run's next round, and writes the run's model to the
  /// tensors. Throws Mismatch if the model or the options differ from the run's.
  DiLoCo(Group group, Model model, DiLoCoOptions options = {});
  DiLoCo(Group group, const TensorView& parameters, DiLoCoOptions options = {})
      : DiLoCo(std::move(group), Model{.tensors = {{"parameters", parameters}}},
               std::move(options)) {}
  ~DiLoCo() noexcept(false) override;  // NOLINT(bugprone-exception-escape)

  /// Call it after each step of the inner optimizer. A round starts when one is due, or when the
  /// others wait for this peer, and ends `overlap` calls later.
  void step();

  /// Runs `use` with the last committed model in the tensors, and then restores the local work.
  void shared(const std::function<void()>& use);
  /// The two halves of that. No step or round may come between them.
  void swap_in_shared();
  void swap_out_shared();

  /// Whether the trained tensors differ from the last committed model.
  bool parameters_moved();

  /// Names the bits of the shared model and the momentum.
  std::uint64_t fingerprint() const;

 private:
  class Trainer;
  static std::unique_ptr<training::Member> make(DiLoCo* run, Group group, Model model,
                                                DiLoCoOptions options);
  training::Stepper& trainer() const;
};

}  // namespace libatoll
