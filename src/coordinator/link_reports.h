#pragma once

#include <functional>
#include <map>

#include "coordinator/roster.h"

namespace libatoll::coordinator {

/// Decides what a broken data link means. Most often one end has died, and its own connection is
/// about to say so. Only if both ends answer a probe is the link itself at fault, and then the peer
/// with the most broken links is removed. A link between a newcomer and one that has trained costs
/// the newcomer, unless the other must go anyway.
class LinkReports {
 public:
  explicit LinkReports(Roster& roster) : roster_(roster) {}

  void add(PeerId from, const Broken& broken);
  void answer(PeerId from, const Probe& probe) { answered_[from] = probe.number; }
  /// `holds_model` says who would take something with them.
  void advance(const std::function<bool(PeerId)>& holds_model);

  /// While this is false, an attempt might start over a link that is known not to work.
  bool settled() const;

 private:
  struct Link {
    std::uint64_t probe;
    Broken first;  // The report of the end that noticed first.
  };

  Roster& roster_;
  std::map<std::pair<PeerId, PeerId>, Link> reports_;
  std::map<PeerId, std::uint64_t> answered_;
  std::uint64_t probes_ = 0;
};

}  // namespace libatoll::coordinator
