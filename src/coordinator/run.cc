#include "coordinator/run.h"

#include <fmt/format.h>

#include <algorithm>

#include "coordinator/lockstep_round.h"

namespace libatoll::coordinator {
namespace {

// How long the last holders of the state wait for a connected peer to ask for it.
constexpr double kLatecomerSeconds = 60;
constexpr std::size_t kMostDonors = 8;

}  // namespace

Run::Run(int index, Roster& roster, Ledger& ledger, Output& output)
    : index_(index),
      roster_(roster),
      progress_(ledger.runs.at(index)),
      output_(output),
      pacer_(roster.settings().silence) {
  for (auto* ids :
       {&progress_.members, &progress_.released, &progress_.dropped, &progress_.refused})
    std::erase_if(*ids, [&](PeerId id) { return !roster.has(id); });
}

// One that was released may not have heard so.
bool Run::is_through_with(PeerId id) const {
  return progress_.released.contains(id) && !progress_.survivors.contains(id);
}

bool Run::takes(PeerId id) const {
  return !progress_.released.contains(id) && (alive() || !progress_.dropped.contains(id));
}

std::vector<PeerId> Run::awaited() const {
  return roster_.select([this](const Peer& peer) {
    const PeerId id = peer.member.id;
    return alive() ? has_member(id)
                   : peer.in_view && takes(id) && !progress_.refused.contains(id) &&
                         !pacer_.has_missed(id);
  });
}

// A data-parallel peer that comes back is a newcomer, since its optimizer may be a step behind.
bool Run::holds_state(PeerId id) const {
  const Standing& holds = report(id).holds;
  if (has_member(id)) return !holds.run.empty();
  return alive() && !progress_.lockstep && progress_.is(holds);
}

bool Run::has_waited(Wait what, double seconds) {
  if (std::exchange(wait_, what) != what) {
    expired_ = false;
    output_.timers.push_back({seconds, index_});
  }
  return expired_;
}

bool Run::is_uneventful(PeerId id, const Report& report) {
  const bool ordinary = has_member(id) && !report.leaving && report.spec.empty() &&
                        !report.pace.summons && report.heard == progress_.last.epoch &&
                        !report.holds.run.empty();
  if (!ordinary || slack_ == 0) return false;
  --slack_;
  return true;
}

bool Run::vote(PeerId id, const Vote& vote) {
  if (!round_) return false;
  if (vote.outcome == Outcome::away && vote.epoch == round_->epoch() && roster_.at(id).entry) {
    round_->leave_out(roster_.name(id), vote.reason);
    drop(id);
    roster_.send(id, Followers{});
    roster_.dismiss(id, Failure::again, vote.reason);
    return false;
  }
  round_->vote(id, vote);
  return vote.epoch == round_->epoch() && !round_->agreed() && !round_->needs_attempt();
}

void Run::drop(PeerId id) {
  output_.store |= progress_.members.erase(id) > 0;
  if (followers_.erase(id) > 0) tell_of_followers();
  if (round_) round_->drop(id);
}

void Run::withdraw(PeerId id) {
  if (alive() && !progress_.released.contains(id)) progress_.dropped.insert(id);
  progress_.survivors.erase(id);
  drop(id);
}

void Run::forget(PeerId id) {
  drop(id);
  pacer_.forget(id);
  for (auto* ids : {&progress_.released, &progress_.dropped, &progress_.refused}) ids->erase(id);
}

void Run::refuse(PeerId id, Failure failure, const std::string& why) {
  roster_.note(true, fmt::format("refused {}: {}", roster_.name(id), why));
  roster_.dismiss(id, failure, fmt::format("{} cannot join the run: {}", roster_.name(id), why));
  progress_.refused.insert(id);
  drop(id);
}

// Data-parallel steps are not stored, and they change no membership.
void Run::recover(const std::map<PeerId, Recap>& recaps) {
  for (const auto& [id, recap] : recaps) {
    const Commit& commit = recap.commit;
    if (has_member(id)) spec_ = recap.spec;
    if (commit.run != index_ || commit.generation != progress_.generation ||
        commit.record.number <= progress_.round) {
      continue;
    }
    progress_.last = commit;
    progress_.round = commit.record.number;
    progress_.step = commit.record.step;
    progress_.cursor = commit.record.cursor;
  }
  std::erase_if(progress_.members, [&](PeerId id) { return !recaps.contains(id); });
  if (alive() && !progress_.lockstep) tell_of_followers();
}

void Run::forget_unheard(PeerId id, Epoch heard) {
  if (has_member(id) && heard < progress_.last.epoch) withdraw(id);
}

bool Run::advance(const std::vector<PeerId>& entrants, bool may_begin) {
  slack_ = 0;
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
  if (entrants.empty()) {
    summon(entrants);
    wait_ = Wait::nothing;
    return false;
  }
  if (repeat_commit(entrants)) return true;
  if (!alive()) return found(entrants);
  if (screen(entrants) || send_back(entrants)) return true;
  summon(entrants);
  if (!gathered(entrants)) return false;
  if (leave_out_absent(entrants)) return true;
  if (waits_for_latecomers(entrants) || waits_for_follower(entrants)) return false;
  open_round(entrants);
  return true;
}

// Peers that gossip meet when one of them is gone, when one calls for it, and for a newcomer. In
// data parallel they must stop waiting for the buckets of one that has dropped out of the run.
void Run::summon(const std::vector<PeerId>& entrants) {
  const std::vector<PeerId>& trainers = progress_.last.lineup.trainers;
  if (trainers.empty()) return;
  const auto is_member = [this](PeerId id) { return has_member(id); };
  const bool at_once =
      !std::ranges::all_of(trainers, is_member) ||
      std::ranges::any_of(entrants, [this](PeerId id) { return report(id).pace.summons; });
  if (!at_once && (progress_.lockstep || std::ranges::all_of(entrants, is_member))) return;
  std::vector<PeerId> ids;
  for (const PeerId id : progress_.members) {
    const auto [told, first] = summoned_.try_emplace(id, at_once);
    if (first || (at_once && !std::exchange(told->second, true))) ids.push_back(id);
  }
  roster_.send(ids, CallIn{progress_.round, !at_once});
}

// A peer that missed the last commit still holds its result, even if it was removed meanwhile.
bool Run::repeat_commit(const std::vector<PeerId>& entrants) {
  const Epoch last = progress_.last.epoch;
  bool any = false;
  for (const PeerId id : entrants) {
    const Report& one = report(id);
    if (one.heard >= last) continue;
    if (progress_.lockstep ? !progress_.survivors.contains(id) : one.voted != last) continue;
    Commit commit = progress_.last;
    progress_.finished &= one.leaving;
    commit.released = finished() || progress_.released.contains(id);
    (commit.released ? progress_.released : progress_.members).insert(id);
    if (spec_.empty()) spec_ = one.spec;
    roster_.commit({id}, std::move(commit));
    summoned_.erase(id);  // A commit ends every earlier call.
    output_.store = any = true;
  }
  return any;
}

// Refuses newcomers whose model, settings or history differ from the run's, and says if any did.
bool Run::screen(const std::vector<PeerId>& entrants) {
  bool any = false;
  for (const PeerId id : entrants) {
    const Report& one = report(id);
    if (one.spec.empty()) continue;
    const bool holds = !one.holds.run.empty() && !has_member(id);
    if (const auto why = difference(one.spec, spec_)) {
      refuse(id, Failure::mismatch, *why);
    } else if (holds && one.holds.run != progress_.run) {
      refuse(id, Failure::refused,
             fmt::format("its checkpoint is of run {}, and this is run {}. To go on from it, start "
                         "the run anew with this peer among its founders; to join, give it "
                         "another folder",
                         one.holds.run, progress_.run));
    } else if (holds && one.holds.round > progress_.round) {
      refuse(id, Failure::refused,
             fmt::format("its state is of round {}, ahead of the run's round {}. To go on from it, "
                         "start all peers anew; to join, move its checkpoints away",
                         one.holds.round, progress_.round));
    } else {
      continue;
    }
    any = true;
  }
  return any;
}

bool Run::all_are_leaving() const {
  return std::ranges::all_of(progress_.members, [this](PeerId id) {
    return roster_.at(id).wants(Purpose::train) && report(id).leaving;
  });
}

void Run::tell_of_followers() {
  std::vector<PeerId> members(progress_.members.begin(), progress_.members.end());
  std::erase_if(members, [this](PeerId id) { return !roster_.has(id); });
  roster_.send(members, Followers{{followers_.begin(), followers_.end()}});
}

// Followers start at different members, so that many can join at once.
bool Run::send_back(const std::vector<PeerId>& entrants) {
  bool any = false;
  for (const PeerId id : entrants) {
    const Report& one = report(id);
    if (!one.follows || has_member(id) || holds_state(id) || one.caught_up == progress_.round ||
        all_are_leaving()) {
      continue;
    }
    pacer_.note(id, one);
    std::vector<PeerId> donors = roster_.select(
        [this](const Peer& peer) { return peer.in_view && has_member(peer.member.id); });
    if (donors.empty()) continue;
    std::ranges::rotate(donors, donors.begin() + static_cast<std::ptrdiff_t>(id % donors.size()));
    donors.resize(std::min(donors.size(), kMostDonors));
    followers_.insert(id);
    if (one.pace.overlaps && one.caught_up + 1 == progress_.round) close_behind_.insert(id);
    tell_of_followers();
    roster_.send_back(id, {0, progress_.generation, progress_.round, std::move(donors)});
    any = true;
  }
  return any;
}

// Whether all members are here, or the round has waited long enough for the rest.
bool Run::gathered(const std::vector<PeerId>& entrants) {
  std::vector<const Report*> ready;
  std::set<PeerId> absent = progress_.members;
  for (const PeerId id : entrants) {
    absent.erase(id);
    if (holds_state(id)) ready.push_back(&report(id));
  }
  if (absent.empty()) return true;

  const std::vector<PeerId> missing(absent.begin(), absent.end());
  slack_ = missing.size() - 1;
  if (wait_ != Wait::answers) {
    const std::size_t live = ready.size() + missing.size();
    const auto clock = pacer_.clock(ready, live);
    if (!clock || clock->reason == Pacer::Reason::leaver)
      slack_ = std::max<std::size_t>(Pacer::short_of_quorum(ready, live), 1) - 1;
    if (!clock) return false;
    constexpr std::array kWaits{Wait::leaver, Wait::quorum, Wait::urgency};
    if (!has_waited(kWaits.at(static_cast<std::size_t>(clock->reason)), clock->seconds))
      return false;
    roster_.send(missing, CallIn{progress_.round});
  }
  const std::optional<double> time = pacer_.time_to_answer(ready, missing);
  return has_waited(Wait::answers, time.value_or(0)) && time;
}

// One that comes before the round opens after all still holds the state, and takes part.
bool Run::leave_out_absent(const std::vector<PeerId>& entrants) {
  std::set<PeerId> absent = progress_.members;
  for (const PeerId id : entrants) absent.erase(id);
  for (const PeerId id : absent) {
    left_out_[id] = {roster_.name(id), pacer_.note_miss(id)};
    roster_.send(id, Followers{});
    progress_.members.erase(id);
  }
  if (absent.empty()) return false;
  for (const PeerId id : entrants) {
    if (progress_.is(report(id).holds)) progress_.members.insert(id);
  }
  return true;
}

// One that is fetching the state is waited for until it has it.
bool Run::waits_for_latecomers(const std::vector<PeerId>& entrants) {
  if (closing_ || !all_are_leaving()) return false;
  const auto late = roster_.select([&](const Peer& peer) {
    const PeerId id = peer.member.id;
    return !peer.entry && !progress_.released.contains(id) && !progress_.dropped.contains(id) &&
           !progress_.refused.contains(id) && std::ranges::find(entrants, id) == entrants.end();
  });
  if (late.empty()) return false;
  if (wait_ != Wait::latecomers) {
    const std::string text =
        fmt::format("the run ends; waiting up to {:g} s for {} to fetch the final model",
                    kLatecomerSeconds, roster_.name(late.front()));
    roster_.note(true, text);
    roster_.send(entrants.front(), Notice{text});
  }
  return !has_waited(Wait::latecomers, kLatecomerSeconds) ||
         std::ranges::any_of(late, [this](PeerId id) { return followers_.contains(id); });
}

// Rounds that overlap the steps may follow each other with no gap in which a follower could enter.
bool Run::waits_for_follower(const std::vector<PeerId>& entrants) {
  for (const PeerId id : entrants) close_behind_.erase(id);
  std::erase_if(close_behind_, [this](PeerId id) { return !followers_.contains(id); });
  if (close_behind_.empty() || all_are_leaving()) return false;
  const double round = report(entrants.front()).pace.round_seconds;
  return !has_waited(Wait::follower, std::max(roster_.settings().silence, round));
}

void Run::open_round(const std::vector<PeerId>& entrants) {
  const bool founding = !alive();
  const bool lockstep = progress_.lockstep = report(entrants.front()).lockstep.on;
  const bool open_to_all = !lockstep || std::ranges::all_of(progress_.members, [this](PeerId id) {
    return LockstepRound::admits_newcomers(report(id));
  });
  const std::size_t followers = followers_.size();
  close_behind_.clear();
  std::vector<Round::Participant> participants;
  for (const PeerId id : entrants) {
    if (!open_to_all && !has_member(id)) continue;
    left_out_.erase(id);
    followers_.erase(id);
    pacer_.note(id, report(id));
    guest_room_ = report(id).guest_room;
    roster_.at(id).entry->report.spec.clear();
    participants.push_back({id, roster_.name(id), report(id), holds_state(id)});
  }
  if (followers_.size() != followers) tell_of_followers();
  round_ = lockstep ? std::make_unique<LockstepRound>(std::move(participants), progress_, founding)
                    : std::make_unique<Round>(std::move(participants), progress_, founding);
  for (const auto& [id, miss] : std::exchange(left_out_, {}))
    round_->leave_out(miss.first, miss.second);
  wait_ = Wait::nothing;
}

void Run::attempt() {
  std::vector<PeerId> ids;
  for (const auto* one : round_->survivors()) ids.push_back(one->id);
  const std::optional<Begin> begin = round_->attempt(roster_.next_epoch());
  if (!begin) {
    const bool founding = round_->founding();
    round_.reset();
    for (const PeerId id : ids) {
      drop(id);
      roster_.dismiss(id, founding ? Failure::error : Failure::again,
                      "the model's parameters hold NaN or infinity before any training");
    }
    return;
  }
  std::vector<PeerId> newcomers = roster_.waiting();
  newcomers.insert(newcomers.end(), ids.begin(), ids.end());
  roster_.refresh(newcomers);
  roster_.begin(begin->participants, *begin);
}

// A peer that skipped steps ends its loop a round before the others end theirs. So a leaver stays
// until they have gone past the point where it left, and those that end there hold the same bits.
void Run::choose_members(const Round& round, bool counted) {
  const auto survivors = round.survivors();
  std::optional<std::int64_t> slowest;
  for (const auto* one : survivors) {
    if ((one->report.leaving && !one->report.draining) || !one->member) continue;
    slowest = std::min(slowest.value_or(one->report.cursor), one->report.cursor);
  }
  closing_ = counted && !progress_.lockstep &&
             (survivors.size() > 1 || survivors.front()->report.draining) &&
             std::ranges::all_of(survivors, [](auto* one) { return one->report.leaving; });

  bool reached_end = false;
  progress_.members.clear();
  progress_.survivors.clear();
  for (const auto* one : survivors) {
    const Report& report = one->report;
    const bool stays =
        !report.leaving || closing_ || report.draining ||
        (slowest && (report.unsure || (report.patient && report.cursor >= *slowest)));
    (stays ? progress_.members : progress_.released).insert(one->id);
    progress_.survivors.insert(one->id);
    progress_.dropped.erase(one->id);
    reached_end |= !stays && !report.stopped;
    if (one->weight > 0) pacer_.note_contribution(one->id);
  }
  progress_.finished = progress_.members.empty() && reached_end;
  if (finished()) progress_.newest_at_finish = roster_.peers().rbegin()->first;
}

void Run::commit() {
  const std::unique_ptr<const Round> round = std::move(round_);
  const Record record = round->record();
  const bool counted = record.number > progress_.round;
  const std::set<PeerId> earlier = progress_.members;
  summoned_.clear();
  choose_members(*round, counted);
  // A data-parallel step must not wait for a disk. After a restart, its peers tell of it.
  output_.store |=
      !progress_.lockstep || !counted || !progress_.begun() || earlier != progress_.members;
  progress_.round = record.number;
  progress_.step = record.step;
  progress_.cursor = record.cursor;

  std::vector<PeerId> staying;
  std::vector<PeerId> released;
  for (const auto* one : round->survivors())
    (has_member(one->id) ? staying : released).push_back(one->id);
  const std::vector<PeerId>& eligible = staying.empty() ? released : staying;
  const auto leader = std::ranges::find(eligible, progress_.last.leader);
  progress_.last = {.epoch = round->epoch(),
                    .run = index_,
                    .id = progress_.run,
                    .generation = progress_.generation,
                    .record = record,
                    .counted = counted,
                    .leader = leader != eligible.end() ? *leader : eligible.front(),
                    .lineup = round->lineup()};

  const std::size_t peers = staying.size() + released.size();
  if (round->founding()) {
    roster_.note(false, fmt::format("the run starts, with {} peers", peers));
  } else if (counted && !progress_.lockstep) {
    roster_.note(false, fmt::format("round {} committed at step {}, from {} of {} peers",
                                    record.number, record.step, record.contributors.size(),
                                    std::max(peers, record.contributors.size())));
  }
  roster_.refresh();
  Commit news = progress_.last;
  roster_.commit(staying, news);
  news.released = true;
  roster_.commit(released, std::move(news));
  if (!followers_.empty()) {
    roster_.send(released, Followers{});
    if (earlier != progress_.members) tell_of_followers();
  }
}

}  // namespace libatoll::coordinator
