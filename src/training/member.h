#pragma once

#include <atomic>
#include <mutex>

#include "atoll/run.h"
#include "base/running_mean.h"
#include "group/wire.h"
#include "training/saver.h"
#include "training/termination.h"

namespace libatoll::islands {
class Rank;
}

namespace libatoll::training {

/// How to vote on an attempt.
struct Ballot {
  coordinator::Outcome outcome = coordinator::Outcome::ok;
  std::string reason;
  coordinator::Screening screening;
  bool own_update_bad = false;  ///< Though the attempt went on without it.
};

/// A peer's place in a run, whatever the strategy: its loop, its metrics, and its way through a
/// round. That is enter, attempt and vote until the coordinator commits.
class Member {
 public:
  virtual ~Member() = default;

  virtual void join() = 0;
  virtual void finish() = 0;
  virtual void abandon();
  virtual std::int64_t step_count() const = 0;

  virtual int slots() const { return session_.slots(); }
  virtual std::optional<std::int64_t> next_step(std::int64_t total);
  void log(const std::string& key, double value);

 protected:
  struct Result {
    coordinator::Commit commit;
    std::uint64_t bytes_sent = 0;
    bool own_update_bad = false;
    double seconds = 0;  ///< That it took of the caller's time before record()'s.
  };
  enum class State { joining, member, too_late, left };

  Member(Group group, double weight, CheckpointOptions checkpoint);

  /// Throws Error unless this peer may train, or do `what`, from where it is called.
  void require_member() const;
  virtual void require_own_turn(std::string_view what) const;
  void note_step();
  /// A loop that does not ask next_step() cannot be ended. After SIGTERM this leaves the run, and
  /// lets the signal end the process.
  void heed_termination();

  /// What all strategies say alike. It takes the metrics that were logged.
  coordinator::Report report(bool leaving);
  /// Goes on through restarts of the coordinator, and through this peer's own removal.
  Result agree(coordinator::Report report);
  /// The two halves of that. The first is for whichever thread drives the session.
  Result insist(coordinator::Report& report);
  Result saving_on_error(const std::function<Result()>& agreement);
  /// The part of that which talks to the others.
  virtual Result persist(coordinator::Report& report);
  virtual void rejoin() { session_.rejoin(); }
  /// Why a report is sent, or sent again.
  enum class Occasion : std::uint8_t { first, again, rejoined };
  /// Adds to a report what may change until the commit.
  virtual void restate(coordinator::Report& report, Occasion occasion) = 0;
  virtual Ballot attempt(Wire& wire, const coordinator::Begin& begin) = 0;
  /// Writes a checkpoint of the last commit, if this peer still holds it.
  virtual void save(bool last) = 0;
  /// Only for a strategy whose reports say that it follows.
  virtual void catch_up(const coordinator::Behind& /*behind*/) {}
  /// Takes the commit's word on membership. Gives false if the run had finished.
  bool accept(const coordinator::Commit& commit);
  /// Makes it the last round. Throws if too many in a row had no usable update.
  void record(const Result& result, double seconds);

  Group group_;
  Session& session_;
  Saver saver_;
  State state_ = State::joining;
  coordinator::Record record_;
  coordinator::Standing holds_;  // The last commit, or the checkpoint that it starts from.
  std::int64_t cursor_ = 0;
  bool has_loop_ = false;
  bool looping_ = false;
  bool in_callback_ = false;

  // Other threads may watch the run, and log to it.
  std::atomic<int> index_ = -1;  // Of the run, among the coordinator's.
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> finished_ = false;

 private:
  friend class libatoll::Run;
  friend class islands::Rank;

  bool decide(Result& result);
  void stand_down();
  bool stopping() const { return stopped_ || Termination::requested(); }

  double weight_;
  coordinator::Epoch heard_ = 0;
  coordinator::Epoch voted_ = 0;
  std::optional<Termination> termination_;
  int empty_rounds_ = 0;
  std::int64_t idle_passes_ = 0;  // Of the loop, since the last step.
  bool stepped_ = false;

  std::atomic<bool> leader_ = false;
  std::mutex mutex_;  // Guards the rest.
  std::string id_;
  std::optional<Round> last_round_;
  std::map<std::string, RunningMean> metrics_;
};

/// Throws std::invalid_argument with the rule and the value, unless it is valid.
void require(bool valid, std::string_view rule, double value);

}  // namespace libatoll::training
