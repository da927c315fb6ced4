#include "coordinator/recovery.h"

#include <utility>

namespace libatoll::coordinator {

Recovery::Recovery(Roster& roster) : roster_(roster), active_(!roster.peers().empty()) {
  for (const auto& [id, peer] : roster_.peers()) away_.insert(id);
}

PeerId Recovery::expects(const std::string& fingerprint) const {
  for (const PeerId id : away_) {
    if (roster_.at(id).member.contact.fingerprint == fingerprint) return id;
  }
  return 0;
}

void Recovery::take(PeerId id, FromPeer message) {
  if (away_.contains(id)) {
    if (std::holds_alternative<Hello>(message)) return roster_.welcome(id, true);
    if (auto* recap = std::get_if<Recap>(&message)) {
      result_.recaps[id] = std::move(*recap);
      away_.erase(id);
    }
    return;
  }
  if (const auto* hello = std::get_if<Hello>(&message); hello != nullptr && !hello->grant.guest) {
    for (const PeerId old : roster_.named(hello->name)) away_.erase(old);
  }
  result_.backlog.emplace_back(id, std::move(message));
}

// A peer that is still away may have given up one call to make another.
void Recovery::lose(PeerId id) {
  if (!away_.contains(id)) result_.backlog.emplace_back(id, std::nullopt);
}

void Recovery::give_up(PeerId id) {
  away_.erase(id);
  lose(id);
}

Recovery::Result Recovery::finish() {
  active_ = false;
  return std::exchange(result_, {});
}

}  // namespace libatoll::coordinator
