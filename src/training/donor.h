#pragma once

#include <deque>
#include <map>

#include "group/session.h"
#include "training/shared_model.h"

namespace libatoll::training {

/// Answers a member's followers, on whichever thread drives the session. The state changes only
/// under the training thread's Turn, so every answer is of one round. It keeps no log of rounds.
class Donor final : private Errand {
 public:
  /// `round` always says which round the model is of. Both must outlive it.
  Donor(Session& session, SharedModel& model, const std::int64_t& round);
  ~Donor();
  Donor(const Donor&) = delete;
  Donor& operator=(const Donor&) = delete;

 private:
  bool pump(bool dig) override;
  void take(coordinator::PeerId from, const net::Header& header,
            std::span<const std::byte> payload) override;
  bool answer(engines::Link& link, const net::Header& question);

  Session& session_;
  SharedModel& model_;
  const std::int64_t& round_;
  std::map<coordinator::PeerId, std::deque<net::Header>> questions_;
};

}  // namespace libatoll::training
