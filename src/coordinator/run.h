#pragma once

#include <memory>
#include <set>
#include <vector>

#include "coordinator/pacer.h"
#include "coordinator/roster.h"
#include "coordinator/round.h"

namespace libatoll::coordinator {

/// One training run: who holds its state, and when a round starts. Its members may be fewer than
/// the view, since a peer can finish early or fall behind, and stay connected.
class Run {
 public:
  Run(int index, Roster& roster, Ledger& ledger, Output& output);

  /// Somebody holds its state.
  bool alive() const { return !progress_.members.empty() || round_; }
  bool finished() const { return progress_.finished; }
  bool open() const { return round_ != nullptr; }
  bool has_member(PeerId id) const { return progress_.members.contains(id); }
  bool has_follower(PeerId id) const { return followers_.contains(id); }
  const Spec& spec() const { return spec_; }
  /// How many guests its defense withstands, once a round has said so.
  std::optional<std::size_t> guest_room() const { return guest_room_; }
  bool is_through_with(PeerId id) const;
  /// Whether a peer that asks to train means this run, if it means no earlier one.
  bool takes(PeerId id) const;
  /// Whose requests the next round needs.
  std::vector<PeerId> awaited() const;

  /// Whether this entry, which is a member's ordinary one, cannot be the one that starts a clock or
  /// a round. Most are not, and so cost no pass over all peers.
  bool is_uneventful(PeerId id, const Report& report);
  /// Says whether it was one more vote for an attempt that still lacks some.
  bool vote(PeerId id, const Vote& vote);
  void withdraw(PeerId id);
  /// For a peer that has disconnected.
  void forget(PeerId id);
  void on_timer() { expired_ = true; }
  /// `entrants` have an open request for this run. Returns whether anything happened.
  bool advance(const std::vector<PeerId>& entrants, bool may_begin);

  /// After a restart: learns what only the peers know.
  void recover(const std::map<PeerId, Recap>& recaps);
  /// A peer that withdraws does not know that it is a member, if it never heard the last commit.
  void forget_unheard(PeerId id, Epoch heard);

 private:
  // What the run's one timer is for.
  enum class Wait : std::uint8_t {
    nothing,
    any_holder,
    newer_holders,
    latecomers,
    leaver,
    quorum,
    urgency,
    answers,
    follower
  };

  const Report& report(PeerId id) const { return roster_.at(id).entry->report; }
  bool holds_state(PeerId id) const;
  /// Starts the timer unless it runs for this already, and says whether it has expired.
  bool has_waited(Wait what, double seconds);
  void drop(PeerId id);
  void refuse(PeerId id, Failure failure, const std::string& why);

  // With no member. See run_founding.cc.
  bool found(const std::vector<PeerId>& entrants);
  void turn_away(PeerId id);
  bool await_any_holder(const std::vector<PeerId>& entrants);
  bool resume(const std::vector<PeerId>& entrants, const std::vector<PeerId>& holders);
  void choose_spec(const std::vector<PeerId>& entrants);

  void summon(const std::vector<PeerId>& entrants);
  bool repeat_commit(const std::vector<PeerId>& entrants);
  bool screen(const std::vector<PeerId>& entrants);
  bool send_back(const std::vector<PeerId>& entrants);
  bool gathered(const std::vector<PeerId>& entrants);
  bool waits_for_latecomers(const std::vector<PeerId>& entrants);
  bool waits_for_follower(const std::vector<PeerId>& entrants);
  bool all_are_leaving() const;
  void tell_of_followers();
  bool leave_out_absent(const std::vector<PeerId>& entrants);
  void open_round(const std::vector<PeerId>& entrants);
  void attempt();
  void choose_members(const Round& round, bool counted);
  void commit();

  int index_;
  Roster& roster_;
  Progress& progress_;
  Output& output_;

  Spec spec_;
  std::optional<std::size_t> guest_room_;
  Pacer pacer_;
  std::set<PeerId> followers_;
  std::set<PeerId> close_behind_;  // Followers that lack only the last round.
  std::map<PeerId, std::pair<std::string, std::string>> left_out_;  // With name and reason.
  std::map<PeerId, bool> summoned_;  // To the next round of gossip, and whether at once.
  std::size_t slack_ = 0;            // So many more members may enter to no effect.
  Wait wait_ = Wait::nothing;
  bool expired_ = false;
  bool closing_ = false;  // The next round only compares the final states.
  std::unique_ptr<Round> round_;
};

}  // namespace libatoll::coordinator
