#pragma once

#include "coordinator/round.h"

namespace libatoll::coordinator {

/// A round of data parallel. It is one of three:
///
/// - a step among the members that still train, which needs no attempt if all hold its result;
/// - a meeting, in which founders, newcomers and peers that have drifted become replicas, and
///   nobody's work counts;
/// - the closing, in which all that have stayed get the newest model.
///
/// An attempt takes only those that it needs. It has a donor unless it is a step.
class LockstepRound final : public Round {
 public:
  LockstepRound(std::vector<Participant> participants, const Standing& progress, bool founding);

  /// Newcomers must wait, unless this is so for every member.
  static bool admits_newcomers(const Report& member) {
    return member.leaving || member.lockstep.meets || member.lockstep.between_steps;
  }

  std::optional<Begin> attempt(Epoch epoch) override;
  Lineup lineup() const override;

 private:
  std::vector<Participant*> present(bool (*wanted)(const Participant&));
  static Participant* newest(std::vector<Participant*> holders);
  void plan_step(const std::vector<Participant*>& trainers, Begin& begin);
  bool plan_handover(const std::vector<Participant*>& trainers, Begin& begin);

  bool meeting_ = false;
};

}  // namespace libatoll::coordinator
