#pragma once

#include "training/member.h"
#include "training/schedule.h"
#include "training/shared_model.h"

namespace libatoll::training {

/// A member that trains its own copy of a SharedModel, and brings the difference to each round.
class Sharer : public Member {
 public:
  void finish() override;
  std::int64_t step_count() const override { return record_.step + steps_; }
  std::uint64_t fingerprint() const { return fingerprint_; }

 protected:
  using Member::Member;

  /// Makes the shared model, of the tensors or of a checkpoint.
  void share(Model model, const DiLoCoOptions& options);
  void round(bool leaving);
  /// Takes the Turn, and brings what `agreement` gives into the tensors.
  void conclude(bool leaving, const std::function<Result()>& agreement);

  virtual coordinator::Spec spec() const = 0;
  /// Readies this peer for a round.
  virtual coordinator::Report standing(bool leaving) = 0;
  /// Helps with that: what the steps since the last commit took, and what they changed.
  coordinator::Pace pace(const Grace& grace, std::optional<int> quorum);
  void report_work(coordinator::Report& report);
  /// Whether it took fewer steps than it was to, and so goes on from where the furthest peer is.
  virtual bool is_short() const = 0;
  /// For a warning: what becomes of the steps of a peer that missed a round.
  virtual std::string fate_of_steps() const = 0;
  /// Writes the commit to the tensors. With `afresh`, none of this peer's own work is to stay
  /// there.
  virtual void deliver(const coordinator::Commit& commit, bool /*afresh*/) {
    model_->commit(commit.counted);
  }
  /// The commit is in the tensors.
  virtual void committed(const coordinator::Commit& commit) = 0;
  /// After that, and without the Turn, if somebody brought work.
  virtual void announce() = 0;
  virtual bool wants_checkpoint() const { return saver_.due(); }

  void restate(coordinator::Report& report, Occasion occasion) override;
  void save(bool last) override;

  std::optional<SharedModel> model_;  // Freed on leaving.
  std::int64_t steps_ = 0;            // That no commit has had.
  std::int64_t brought_ = 0;          // Of those, to the open round.
  double step_seconds_ = 0;

 private:
  friend class islands::Rank;

  void apply(const Result& result, const coordinator::Standing& from, bool leaving,
             net::Duration start);

  net::Duration committed_at_{};  // Or earlier, by the time of the steps that overlapped it.
  net::Duration entered_at_{};
  std::atomic<std::uint64_t> fingerprint_ = 0;
};

/// These throw std::invalid_argument.
void check_outer_step(double lr, double momentum, std::optional<std::int64_t> warmup);
void check_pace(std::optional<int> quorum, const Grace& grace);
/// For peers to compare.
void describe_pace(coordinator::Spec& spec, std::optional<int> quorum, const Grace& grace);

}  // namespace libatoll::training
