#pragma once

#include "training/member.h"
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
  /// The commit is in the tensors.
  virtual void committed(const coordinator::Commit& commit) = 0;
  /// After that, and without the Turn, if somebody brought work.
  virtual void announce() = 0;
  virtual bool wants_checkpoint() const { return saver_.due(); }

  void restate(coordinator::Report& report, Occasion occasion) override;
  void save(bool last) override;

  std::optional<SharedModel> model_;  // Freed on leaving.
  std::int64_t steps_ = 0;            // Since the last commit.
  double step_seconds_ = 0;

 private:
  void apply(const Result& result, std::int64_t from_round, bool leaving);

  net::Duration committed_at_{};
  std::atomic<std::uint64_t> fingerprint_ = 0;
};

/// These throw std::invalid_argument.
void check_outer_step(double lr, double momentum, std::optional<std::int64_t> warmup);
void check_pace(std::optional<int> quorum, const Grace& grace);
/// The rounds of plain averaging, of so many steps each.
std::int64_t warmup_rounds(std::optional<std::int64_t> warmup, std::int64_t sync_every);
/// For peers to compare.
void describe_pace(coordinator::Spec& spec, std::optional<int> quorum, const Grace& grace);

}  // namespace libatoll::training
