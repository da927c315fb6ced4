#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "coordinator/roster.h"

namespace libatoll::coordinator {

/// The time after a restart in which the stored view's peers come back. Nothing is decided
/// meanwhile, since any of them may know of a commit that the others missed.
class Recovery {
 public:
  struct Result {
    std::map<PeerId, Recap> recaps;
    /// All else that came, in order. No message stands for the end of a connection.
    std::vector<std::pair<PeerId, std::optional<FromPeer>>> backlog;
  };

  explicit Recovery(Roster& roster);

  bool active() const { return active_; }
  bool complete() const { return away_.empty(); }
  /// The id of the peer with this key, if it is away; else 0.
  PeerId expects(const std::string& fingerprint) const;

  void take(PeerId id, FromPeer message);
  void lose(PeerId id);
  /// That peer will not come back.
  void give_up(PeerId id);
  void expire() { away_.clear(); }
  Result finish();

 private:
  Roster& roster_;
  std::set<PeerId> away_;
  bool active_;
  Result result_;
};

}  // namespace libatoll::coordinator
