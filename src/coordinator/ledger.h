#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "coordinator/messages.h"

namespace libatoll::coordinator {

/// How far one training run has come. A script with several `with` blocks makes several runs.
struct Progress : Standing {
  bool finished = false;
  bool lockstep = false;

  // These name only peers that are connected.
  std::set<PeerId> members;
  std::set<PeerId> released;  ///< They left in good order.
  std::set<PeerId> dropped;   ///< They left by an error.
  std::set<PeerId> refused;
  PeerId newest_at_finish = 0;

  Commit last;
  std::set<PeerId> survivors;  ///< Of that commit, who may not all have heard of it.

  bool is(const Standing& other) const {
    return other.run == run && other.generation == generation && other.round == round;
  }
  bool begun() const { return round > 0 || finished; }
};

/// What the coordinator stores before it announces it, and starts from after a restart.
struct Ledger {
  std::string run_id;
  std::uint64_t starts = 0;          ///< Of coordinators. Each gives out ids of its own.
  Epoch epoch_limit = 0;             ///< No epoch above it has been used.
  std::map<std::string, int> slots;  ///< Of the peers that gave a name.
  View view;                         ///< The last that was published.
  std::set<PeerId> present;          ///< Its members that are still in it.
  std::vector<Halt> halts;           ///< The end of the view before it, and who has gone since.
  Epoch block = 0;                   ///< The last atomic block that committed.
  std::deque<Progress> runs;

  std::map<std::string, std::string> holders;  ///< The invites of names, but for the first one's.
  std::set<std::string> banned;                ///< Names.
  std::set<std::string> closed;                ///< Invites that take no new names.
};

struct Settings {
  int peers = 1;  ///< How many must connect before the first view.
  int slots = 0;  ///< How many there are, or 0 for as many as peers come.
  double silence = 10;
  bool launched = false;         ///< The coordinator is told when a peer's process ends.
  std::set<std::string> guests;  ///< Those that the launcher starts beside the `peers`.
};

/// What an event makes the coordinator do, in this order.
struct Output {
  struct Letter {
    std::vector<std::pair<PeerId, Ticket>> to;  ///< See stamp().
    ToPeer message;
  };
  /// Takes the place of the last one for that run, or for -1, which is the coordinator's own.
  struct Timer {
    double seconds = 0;
    int run = 0;
  };
  struct Note {
    bool warning = false;
    std::string text;
  };

  bool store = false;
  std::vector<Letter> letters;
  std::vector<PeerId> disconnect;
  std::vector<Timer> timers;
  std::vector<Note> notes;
};

}  // namespace libatoll::coordinator
