#pragma once

#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "atoll/checkpoint.h"
#include "atoll/group.h"
#include "atoll/tensor.h"

namespace libatoll {

namespace training {
class Member;
}

enum class Role : std::uint8_t {
  trained,  ///< Floating. Its updates or gradients are averaged.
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
  /// For DiLoCo: this peer's update was not finite, or too large. Reset the inner optimizer.
  std::function<void()> repair;
};

/// A committed round.
struct Round {
  std::int64_t number = 0;  ///< From 1.
  std::int64_t step = 0;    ///< The run's optimizer steps so far.
  std::vector<std::string> contributors;
  std::map<std::string, std::string> rejected;  ///< From name to reason.
  std::map<std::string, double> metrics;        ///< The peers' mean of what they logged.
  double seconds = 0;                           ///< That it kept this peer from training.
  std::uint64_t bytes_sent = 0;                 ///< By this peer.
  /// Rises when the run resumes from a checkpoint that may not be of its last round.
  std::int64_t generation = 0;
  std::map<std::string, double> scores;  ///< By name: the defense's, where they are finite.
};

/// What every strategy has. A round commits on all its survivors or on none, and a lost peer costs
/// the others no work.
///
/// One thread at a time trains. Any may call log(), stop() and the const functions but
/// step_count(). After a call has thrown from within a round, the peer is out of the run.
class Run {
 public:
  /// Calls finish(), or abandon() if an exception is passing through.
  virtual ~Run() noexcept(false);  // NOLINT(bugprone-exception-escape)
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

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

  /// Saves an object with this slot's checkpoints, and restores it now if it was saved. Each name
  /// is taken once. With no checkpoints it does nothing.
  void track(const std::string& name, Tracked object);
  void track(const std::string& name, const TensorView& values) {
    track(name, Tracked::of({values}));
  }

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

 protected:
  explicit Run(std::unique_ptr<training::Member> member);
  /// For the constructor.
  void join();
  /// For the destructor, so that callbacks still see the whole object.
  void leave();
  training::Member& member() const { return *member_; }

 private:
  std::unique_ptr<training::Member> member_;
  int exceptions_at_start_;
};

class Run::Steps {
 public:
  Steps(Run& run, std::int64_t total) : run_(&run), total_(total) {}

  Steps begin() { return ++*this; }
  std::default_sentinel_t end() const { return {}; }
  std::int64_t operator*() const { return *step_; }
  bool operator==(std::default_sentinel_t) const { return !step_; }
  Steps& operator++() {
    step_ = run_->next_step(total_);
    return *this;
  }

 private:
  Run* run_;
  std::int64_t total_;
  std::optional<std::int64_t> step_;
};

inline Run::Steps Run::steps(std::int64_t total) { return {*this, total}; }

}  // namespace libatoll
