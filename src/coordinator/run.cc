#include "coordinator/run.h"

#include <fmt/format.h>

#include <algorithm>

#include "coordinator/lockstep_round.h"

namespace libatoll::coordinator {
namespace {

// How long the last holders of the state wait for a connected peer to ask for it.
constexpr double kLatecomerSeconds = 60;

}  // namespace

bool Run::takes(PeerId id) const {
  return !released_.contains(id) && (alive() || !dropped_.contains(id));
}

std::vector<PeerId> Run::awaited() const {
  return roster_.select([this](const Peer& peer) {
    const PeerId id = peer.member.id;
    return alive() ? members_.contains(id) : peer.in_view && takes(id) && !refused_.contains(id);
  });
}

void Run::vote(PeerId id, const Vote& vote) {
  if (round_) round_->vote(id, vote);
}

void Run::drop(PeerId id) {
  if (members_.erase(id) > 0) dropped_.insert(id);
  if (round_) round_->drop(id);
}

bool Run::advance(const std::vector<PeerId>& entrants, bool may_begin) {
  if (round_) {
    if (round_->survivors().empty()) {
      round_.reset();
    } else if (round_->agreed()) {
      commit();
    } else if (round_->needs_attempt() && may_begin) {
      attempt();
    } else {
      return false;
    }
    return true;
  }
  if (entrants.empty()) return false;
  if (!alive() && progress().begun()) {
    for (const PeerId id : entrants) turn_away(id);
    return true;
  }
  if (alive() && screen(entrants)) return true;

  const std::set<PeerId> here(entrants.begin(), entrants.end());
  const auto present = [&](PeerId id) { return here.contains(id); };
  if (roster_.view().empty() || !std::ranges::all_of(awaited(), present)) return false;
  if (!alive()) {
    // Peers that connected a moment after the first view are founders too.
    if (const auto late = roster_.waiting(); !late.empty()) {
      roster_.publish(late);
      return true;
    }
    choose_spec(entrants);
    if (screen(entrants)) return true;
  } else if (waits_for_latecomers(entrants)) {
    return false;
  }
  open_round(entrants);
  return true;
}

// Fresh weights must never pass for the state of a run that has made progress.
void Run::turn_away(PeerId id) {
  const Progress& at = progress();
  if (at.finished && id > newest_at_finish_) {
    released_.insert(id);
    roster_.commit(id, {.run = index_, .record = {at.round, at.step, at.cursor}, .released = true});
    return;
  }
  refused_.insert(id);
  roster_.dismiss(id, Failure::error,
                  fmt::format("the run {} round {}, and no peer that holds its model is left. To "
                              "start over, start a coordinator in a new folder",
                              at.finished ? "finished with" : "reached", at.round));
}

void Run::choose_spec(const std::vector<PeerId>& entrants) {
  std::map<Spec, int> counts;
  for (const PeerId id : entrants) ++counts[report(id).spec];
  spec_ = report(*std::ranges::max_element(entrants, {}, [&](PeerId id) {
            return counts[report(id).spec];
          })).spec;
}

// Refuses newcomers whose model or settings differ from the run's, and says if there were any.
bool Run::screen(const std::vector<PeerId>& entrants) {
  bool any = false;
  for (const PeerId id : entrants) {
    if (members_.contains(id)) continue;
    if (const auto why = difference(report(id).spec, spec_)) {
      output_.notes.push_back({true, fmt::format("refused {}: {}", roster_.name(id), *why)});
      roster_.dismiss(id, Failure::mismatch,
                      fmt::format("{} cannot join the run: {}", roster_.name(id), *why));
      refused_.insert(id);
      any = true;
    }
  }
  return any;
}

bool Run::waits_for_latecomers(const std::vector<PeerId>& entrants) {
  if (patience_ == Patience::spent ||
      !std::ranges::all_of(members_, [this](PeerId id) { return report(id).leaving; })) {
    return false;
  }
  const auto late = roster_.select([&](const Peer& peer) {
    const PeerId id = peer.member.id;
    return !released_.contains(id) && !dropped_.contains(id) && !refused_.contains(id) &&
           std::ranges::find(entrants, id) == entrants.end() && !peer.entry;
  });
  if (late.empty()) return false;
  if (std::exchange(patience_, Patience::running) == Patience::unused) {
    output_.timers.push_back({kLatecomerSeconds, index_});
    output_.notes.push_back({true, fmt::format("the run ends; waiting up to {:g} s for {} to fetch "
                                               "the final model",
                                               kLatecomerSeconds, roster_.name(late.front()))});
  }
  return true;
}

void Run::open_round(const std::vector<PeerId>& entrants) {
  lockstep_ = report(entrants.front()).lockstep.on;
  const bool open_to_all = !lockstep_ || std::ranges::all_of(members_, [this](PeerId id) {
    return LockstepRound::admits_newcomers(report(id));
  });
  std::vector<Round::Participant> participants;
  for (const PeerId id : entrants) {
    if (!open_to_all && !members_.contains(id)) continue;
    roster_.at(id).entry->report.spec.clear();
    participants.push_back({id, roster_.name(id), report(id), members_.contains(id)});
  }
  const bool founding = !alive();
  round_ = lockstep_
               ? std::make_unique<LockstepRound>(std::move(participants), progress(), founding)
               : std::make_unique<Round>(std::move(participants), progress(), founding);
}

void Run::attempt() {
  std::vector<PeerId> ids;
  for (const auto* one : round_->survivors()) ids.push_back(one->id);
  const std::optional<Begin> begin = round_->attempt(roster_.next_epoch());
  if (!begin) {
    const char* reason = round_->founding()
                             ? "the model's parameters hold NaN or infinity before any training"
                             : "every peer that held the run's model was lost";
    round_.reset();
    for (const PeerId id : ids) {
      drop(id);
      roster_.dismiss(id, Failure::error, reason);
    }
    return;
  }
  std::vector<PeerId> newcomers = roster_.waiting();
  newcomers.insert(newcomers.end(), ids.begin(), ids.end());
  roster_.refresh(newcomers);
  for (const PeerId id : begin->participants) roster_.begin(id, *begin);
}

void Run::commit() {
  const std::unique_ptr<const Round> last = std::move(round_);
  const Round& round = *last;
  const auto survivors = round.survivors();
  const Record record = round.record();

  // A peer that skipped steps ends its loop a round before the others end theirs. So a leaver stays
  // until they have gone past the point where it left, and those that end there hold the same bits.
  std::optional<std::int64_t> slowest;
  for (const auto* one : survivors) {
    if (one->report.leaving || !one->member) continue;
    slowest = std::min(slowest.value_or(one->report.cursor), one->report.cursor);
  }
  bool reached_end = false;
  for (const auto* one : survivors) {
    const Report& report = one->report;
    if (report.leaving &&
        !(slowest && (report.unsure || (report.patient && report.cursor >= *slowest)))) {
      members_.erase(one->id);
      released_.insert(one->id);
      reached_end |= !report.stopped;
    } else {
      members_.insert(one->id);
    }
  }

  std::vector<PeerId> eligible;
  for (const auto* one : survivors) {
    if (members_.empty() || members_.contains(one->id)) eligible.push_back(one->id);
  }
  if (std::ranges::find(eligible, leader_) == eligible.end()) leader_ = eligible.front();

  const bool counted = record.number > progress().round;
  if (round.founding()) {
    output_.notes.push_back(
        {false, fmt::format("the run starts, with {} peers", survivors.size())});
  } else if (counted && !lockstep_) {
    output_.notes.push_back(
        {false, fmt::format("round {} committed at step {}, from {} of {} peers", record.number,
                            record.step, record.contributors.size(), survivors.size())});
  }
  // A data-parallel step must not wait for a disk. It is enough to know that the run has begun.
  output_.store |= !lockstep_ || !progress().begun() || members_.empty();
  progress() = {record.number, record.step, record.cursor, members_.empty() && reached_end};
  patience_ = Patience::unused;
  if (finished()) newest_at_finish_ = roster_.peers().rbegin()->first;

  roster_.refresh();
  const Lineup lineup = round.lineup();
  for (const auto* one : survivors) {
    roster_.commit(one->id, {.epoch = round.epoch(),
                             .run = index_,
                             .record = record,
                             .counted = counted,
                             .leader = leader_,
                             .released = !members_.contains(one->id),
                             .lineup = lineup});
  }
}

}  // namespace libatoll::coordinator
