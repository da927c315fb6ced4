#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "coordinator/messages.h"

namespace libatoll::coordinator {

/// How far one training run has come. A script with several `with` blocks makes several runs.
struct Progress {
  std::int64_t round = 0;
  std::int64_t step = 0;
  std::int64_t cursor = 0;
  bool finished = false;

  bool begun() const { return round > 0 || finished; }
};

/// What the coordinator stores before it announces it, and starts from after a restart.
struct Ledger {
  std::string run_id;
  Epoch epoch_limit = 0;             ///< No epoch above it has been used.
  std::map<std::string, int> slots;  ///< Of the peers that gave a name.
  std::vector<Progress> runs;
};

struct Settings {
  int peers = 1;  ///< How many must connect before the first view.
  int slots = 0;  ///< How many there are, or 0 for as many as peers come.
  double silence = 10;
  bool launched = false;  ///< The coordinator is told when a peer's process ends.
};

/// What an event makes the coordinator do, in this order.
struct Output {
  struct Timer {
    double seconds = 0;
    int run = 0;
  };
  struct Note {
    bool warning = false;
    std::string text;
  };

  bool store = false;
  std::vector<std::pair<PeerId, ToPeer>> messages;
  std::vector<PeerId> disconnect;
  std::vector<Timer> timers;
  std::vector<Note> notes;
};

}  // namespace libatoll::coordinator
