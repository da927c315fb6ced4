#pragma once

#include <deque>
#include <map>

#include "group/session.h"
#include "training/shared_model.h"

namespace libatoll::training {

class Host;

/// Answers a follower's question about a model of that round. Gives false if there is no room, or
/// if this peer has yet to hear of the round in question.
bool answer(SharedModel& model, std::int64_t round, engines::Link& link,
            const net::Header& question);

/// Answers a member's followers, on whichever thread drives the session. The state changes only
/// under the training thread's Turn, so every answer is of one round. It keeps no log of rounds.
class Donor final : private Errand {
 public:
  /// `round` always says which round the model is of. It also drives the `host`, if there is one.
  /// All must outlive it.
  Donor(Session& session, SharedModel& model, const std::int64_t& round, Host* host);
  ~Donor();
  Donor(const Donor&) = delete;
  Donor& operator=(const Donor&) = delete;

 private:
  bool pump(bool dig) override;
  void take(coordinator::PeerId from, const net::Header& header,
            std::span<const std::byte> payload) override;

  Session& session_;
  SharedModel& model_;
  const std::int64_t& round_;
  Host* host_;
  std::map<coordinator::PeerId, std::deque<net::Header>> questions_;
};

}  // namespace libatoll::training
