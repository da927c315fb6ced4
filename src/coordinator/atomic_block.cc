#include "coordinator/atomic_block.h"

#include <algorithm>

namespace libatoll::coordinator {

std::vector<PeerId> AtomicBlock::entrants() const {
  return roster_.select([](const Peer& peer) { return peer.wants(Purpose::atomic); });
}

void AtomicBlock::vote(PeerId id, const Vote& vote) {
  if (vote.epoch != epoch_ || !votes_.contains(id)) return;
  // A retry with nobody lost would repeat for ever.
  const bool unfounded = vote.outcome == Outcome::retry && !roster_.stale();
  votes_[id] = unfounded ? Outcome::failed : vote.outcome;
  roster_.at(id).entry->at = vote.at;

  if (votes_[id] != Outcome::ok) roster_.abandon(id, vote.at, "its atomic block failed");
}

void AtomicBlock::call_in() {
  std::vector<PeerId> done;
  std::vector<PeerId> running;
  for (const auto& [id, vote] : votes_) {
    if (!roster_.has(id)) continue;
    (vote ? done : running).push_back(id);
  }
  roster_.call_in(done, running, "the end of its atomic block");
}

void AtomicBlock::drop(PeerId id) {
  // The others must not wait for one that has gone on to something else.
  if (votes_.erase(id) > 0 && roster_.has(id)) roster_.exclude(id);
}

void AtomicBlock::advance(bool may_begin) {
  if (open() && std::ranges::all_of(votes_, [](auto& vote) { return vote.second.has_value(); })) {
    decide();
  }
  if (open() || !may_begin) return;
  const std::vector<PeerId> ids = entrants();
  if (!ids.empty() && ids == roster_.view()) begin(ids);
}

// Unless it commits, those that keep their request open are the next attempt.
void AtomicBlock::decide() {
  const auto votes = std::exchange(votes_, {});
  const Epoch epoch = std::exchange(epoch_, 0);
  const auto all_voted = [&](Outcome outcome) {
    return std::ranges::all_of(votes, [&](auto& vote) { return vote.second == outcome; });
  };
  if (votes.empty()) return;

  const bool committed = all_voted(Outcome::ok);
  const bool all_failed = all_voted(Outcome::failed);
  if (committed || all_failed) roster_.refresh();
  if (committed) ledger_.block = epoch;
  output_.store |= committed;
  for (const auto& [id, outcome] : votes) {
    if (committed) {
      roster_.commit({id}, {.epoch = epoch});
    } else if (outcome == Outcome::failed) {
      if (!all_failed) roster_.exclude(id);
      roster_.dismiss(id, Failure::error, "the atomic block failed");
    }
  }
}

void AtomicBlock::begin(const std::vector<PeerId>& ids) {
  roster_.refresh();
  epoch_ = roster_.next_epoch();
  for (const PeerId id : ids) votes_[id] = std::nullopt;
  roster_.begin(ids, {.epoch = epoch_});
}

void AtomicBlock::recover(const std::map<PeerId, Recap>& recaps) {
  Epoch newest = 0;
  for (const PeerId id : entrants()) {
    const Epoch attempt = recaps.at(id).attempt;
    if (attempt != 0 && attempt == ledger_.block) {
      roster_.commit({id}, {.epoch = attempt});
    } else {
      newest = std::max(newest, attempt);
    }
  }
  // An attempt that is older than the view had been decided, and all had come out of it.
  if (newest <= roster_.view_epoch()) return;
  epoch_ = newest;
  const std::vector<PeerId> ids = entrants();
  for (const PeerId id : ids) votes_[id] = std::nullopt;
  for (const PeerId id : ids) {
    const Recap& recap = recaps.at(id);
    if (recap.attempt != epoch_) roster_.begin({id}, {.epoch = epoch_});
    if (recap.vote) vote(id, *recap.vote);
  }
}

}  // namespace libatoll::coordinator
