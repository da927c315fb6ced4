#pragma once

#include <memory>
#include <set>
#include <vector>

#include "coordinator/roster.h"
#include "coordinator/round.h"

namespace libatoll::coordinator {

/// One training run: who holds its state, and when a round starts. Its members may be fewer than
/// the view, since a peer can finish early and stay connected.
class Run {
 public:
  Run(int index, Roster& roster, Ledger& ledger, Output& output)
      : index_(index), roster_(roster), ledger_(ledger), output_(output) {}

  /// Somebody holds its state.
  bool alive() const { return !members_.empty() || round_; }
  bool finished() const { return progress().finished; }
  bool open() const { return round_ != nullptr; }
  bool has_member(PeerId id) const { return members_.contains(id); }
  /// Whether a peer that asks to train means this run, if it means no earlier one.
  bool takes(PeerId id) const;
  /// Whose requests the next round needs.
  std::vector<PeerId> awaited() const;

  void vote(PeerId id, const Vote& vote);
  /// For a peer that disconnects or withdraws.
  void drop(PeerId id);
  void on_timer() { patience_ = Patience::spent; }
  /// `entrants` have an open request for this run. Returns whether anything happened.
  bool advance(const std::vector<PeerId>& entrants, bool may_begin);

 private:
  Progress& progress() const { return ledger_.runs.at(index_); }
  const Report& report(PeerId id) const { return roster_.at(id).entry->report; }

  void turn_away(PeerId id);
  bool screen(const std::vector<PeerId>& entrants);
  void choose_spec(const std::vector<PeerId>& entrants);
  bool waits_for_latecomers(const std::vector<PeerId>& entrants);
  void open_round(const std::vector<PeerId>& entrants);
  void attempt();
  void commit();

  int index_;
  Roster& roster_;
  Ledger& ledger_;
  Output& output_;

  Spec spec_;
  std::set<PeerId> members_;
  std::set<PeerId> released_;  // They left in good order.
  std::set<PeerId> dropped_;   // They left by an error.
  std::set<PeerId> refused_;
  PeerId leader_ = 0;
  PeerId newest_at_finish_ = 0;
  enum class Patience { unused, running, spent } patience_ = Patience::unused;
  bool lockstep_ = false;
  std::unique_ptr<Round> round_;
};

}  // namespace libatoll::coordinator
