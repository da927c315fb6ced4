#pragma once

#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "atoll/group.h"
#include "atoll/tensor.h"

namespace libatoll {

enum class Role : std::uint8_t {
  trained,  ///< Floating. Its updates go through the outer optimizer.
  frozen,   ///< Made equal when a peer joins, and never sent again.
  buffer,   ///< Sent whole in a round in which it changed: averaged if floating, else copied from
            ///< the peer that took the most steps.
};

struct Tensor {
  std::string name;
  TensorView view;
  Role role = Role::trained;
};

/// What is trained. The memory is the caller's, and must outlive the run. Trained tensors all live
/// in one place. The callbacks are optional, and run on the training thread.
struct Model {
  std::vector<Tensor> tensors;
  /// Where the tensors are now, in the same order. Asked before Atoll reads or writes them.
  std::function<std::vector<TensorView>()> locate;
  /// Atoll has written to the tensors.
  std::function<void()> written;
  /// This peer's update was not finite, or too large: reset the inner optimizer.
  std::function<void()> repair;
};

/// A committed round.
struct Round {
  std::int64_t number = 0;  ///< From 1.
  std::int64_t step = 0;    ///< The run's optimizer steps so far.
  std::vector<std::string> contributors;
  std::map<std::string, std::string> rejected;  ///< From name to reason.
  std::map<std::string, double> metrics;        ///< The peers' mean of what they logged.
  double seconds = 0;                           ///< That this peer spent in it, waiting included.
  std::uint64_t bytes_sent = 0;                 ///< By this peer.
};

class DiLoCo;

/// All peers must agree on the first five.
struct DiLoCoOptions {
  std::int64_t sync_every = 100;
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
};

/// DiLoCo (Douillard et al., arXiv 2311.08105): every peer takes `sync_every` steps of its own, and
/// then all apply one outer step on their mean update. A round commits on all its survivors or on
/// none, and a lost peer costs the others no work.
///
/// One thread trains. Any may call log(), stop() and the const functions but step_count(). After a
/// call has thrown from within a round, the peer is out of the run.
class DiLoCo {
 public:
  /// Waits for the other founders, or for the run's next round, and writes the run's model to the
  /// tensors. Throws Mismatch if the model or the options differ from the run's.
  DiLoCo(Group group, Model model, DiLoCoOptions options = {});
  DiLoCo(Group group, const TensorView& parameters, DiLoCoOptions options = {})
      : DiLoCo(std::move(group), Model{.tensors = {{"parameters", parameters}}},
               std::move(options)) {}
  /// Calls finish(), or abandon() if an exception is passing through.
  ~DiLoCo() noexcept(false);  // NOLINT(bugprone-exception-escape)
  DiLoCo(const DiLoCo&) = delete;
  DiLoCo& operator=(const DiLoCo&) = delete;

  /// Call it after each step of the inner optimizer. Every `sync_every`th call is a round.
  void step();
  /// Commits the unfinished round, and leaves the run with its result.
  void finish();
  /// Leaves the run and commits nothing.
  void abandon();

  /// The number of the loop's next pass, from where the run stands up to `total`.
  std::optional<std::int64_t> next_step(std::int64_t total);
  class Steps;
  /// The same as a range: `for (auto step : run.steps(1000))`.
  Steps steps(std::int64_t total);
  /// Ends that loop at its next pass. Safe on any thread, and in a signal handler.
  void stop();
  /// Whether the loop reached its end, or the run had finished before this peer came.
  bool finished() const;

  /// Adds to this round's mean of `key`. Values that are not finite are left out.
  void log(const std::string& key, double value);

  /// Runs `use` with the last committed model in the tensors, and then restores the local work.
  void shared(const std::function<void()>& use);
  /// The two halves of that. No step or round may come between them.
  void swap_in_shared();
  void swap_out_shared();

  /// Whether the trained tensors differ from the last committed model.
  bool parameters_moved();

  Group& group();
  int slot() const;
  /// How many slots there are to divide data among. It grows if more peers come.
  int slots() const;
  std::string id() const;
  /// True on one peer. It changes only at a commit.
  bool is_leader() const;
  /// The run's optimizer steps at the last commit, and this peer's since.
  std::int64_t step_count() const;
  std::optional<Round> last_round() const;
  /// Names the bits of the shared model and the momentum.
  std::uint64_t fingerprint() const;

 private:
  class Trainer;
  std::unique_ptr<Trainer> trainer_;
  int exceptions_at_start_;
};

class DiLoCo::Steps {
 public:
  Steps(DiLoCo& run, std::int64_t total) : run_(&run), total_(total) {}

  Steps begin() { return ++*this; }
  std::default_sentinel_t end() const { return {}; }
  std::int64_t operator*() const { return *step_; }
  bool operator==(std::default_sentinel_t) const { return !step_; }
  Steps& operator++() {
    step_ = run_->next_step(total_);
    return *this;
  }

 private:
  DiLoCo* run_;
  std::int64_t total_;
  std::optional<std::int64_t> step_;
};

inline DiLoCo::Steps DiLoCo::steps(std::int64_t total) { return {*this, total}; }

}  // namespace libatoll
