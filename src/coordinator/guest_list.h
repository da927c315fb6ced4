#pragma once

#include <deque>
#include <map>
#include <set>

#include "coordinator/run.h"

namespace libatoll::coordinator {

/// The guests, and which owner is the host of each. They are in no view, and nothing that one says
/// has any effect but on itself. One that loses its host connects anew.
class GuestList {
 public:
  GuestList(Roster& roster, Ledger& ledger, Output& output);

  bool has(PeerId id) const { return guests_.contains(id); }
  /// 0 for none.
  PeerId named(const std::string& name) const;
  /// A launcher has started guests that have yet to ask for a run.
  bool any_expected() const { return !expected_.empty(); }

  void greet(PeerId id, const Hello& hello);
  void take(PeerId id, FromPeer message);
  void remove(PeerId id, const std::string& reason);
  void dismiss(PeerId id, Failure failure, const std::string& reason);
  /// Frees the newest one's slot.
  void make_room();
  /// Says whether it was a guest's.
  bool on_process_ended(const std::string& name);

  /// What a host says of its guests.
  void summon(PeerId host, const Summons& summons);
  void dismiss_for(PeerId host, PeerId id, Failure failure, const std::string& reason);

  /// Gives hosts to those that wait, and tells the rest of commits.
  void advance(const std::deque<Run>& runs);

 private:
  struct Guest {
    Member member;
    std::optional<Enter> entry;
    bool has_entered = false;
    PeerId host = 0;
    int run = -1;
    std::int64_t heard = 0;  // The round.
    bool heard_of_end = false;
  };

  void lodge(PeerId id, const std::deque<Run>& runs);
  void unlodge(Guest& guest);
  void publish(int index);

  Roster& roster_;
  Ledger& ledger_;
  Output& output_;
  std::map<PeerId, Guest> guests_;
  std::map<int, Commit> last_rounds_;  // By run.
  std::set<std::string> expected_;
  std::set<PeerId> outdated_;  // The hosts whose guests have changed.
};

}  // namespace libatoll::coordinator
