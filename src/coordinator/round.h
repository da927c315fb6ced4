#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/ledger.h"

namespace libatoll::coordinator {

/// One round of training from its first attempt to its commit: who gives the state to whom, whose
/// update counts, and what is recorded. Each retry has a participant or a contributor less,
/// or does without NCCL.
class Round {
 public:
  struct Participant {
    PeerId id = 0;
    std::string name;
    Report report;
    bool member = false;    ///< It holds the state that the round starts from.
    bool fetching = false;  ///< Its own state no longer counts.
    bool present = true;
    bool voted = false;
    double weight = 0;  ///< In the current attempt.
  };

  /// Participants come in slot order.
  Round(std::vector<Participant> participants, Standing progress, bool founding);
  virtual ~Round() = default;

  /// Those still present.
  std::vector<const Participant*> survivors() const;
  bool founding() const { return founding_; }
  Epoch epoch() const { return epoch_; }

  /// Starts an attempt. Gives nothing if no survivor holds a state to give the others.
  virtual std::optional<Begin> attempt(Epoch epoch);
  void vote(PeerId id, const Vote& vote);
  void drop(PeerId id);
  /// Names a member that takes no part.
  void leave_out(const std::string& name, const std::string& reason) { rejected_[name] = reason; }

  /// Every survivor holds the result of the attempt.
  bool agreed() const;
  /// The attempt may never finish, or must not.
  bool needs_attempt() const { return epoch_ == 0 || interrupted_; }
  /// Its number is the last round's if nobody brought work.
  Record record() const;
  virtual Lineup lineup() const;

 protected:
  Participant* find(PeerId id);

  std::vector<Participant> participants_;
  Standing progress_;
  bool founding_;
  Epoch epoch_ = 0;
  bool interrupted_ = false;
  std::map<std::string, std::string> rejected_;

 private:
  Participant* choose_donor();

  Screening screening_;
  Epoch screened_in_ = 0;
  std::map<PeerId, std::size_t> places_;
  mutable std::size_t voted_up_to_ = 0;  // Where agreed() last stopped, in epoch `counted_in_`.
  mutable Epoch counted_in_ = 0;
};

}  // namespace libatoll::coordinator
