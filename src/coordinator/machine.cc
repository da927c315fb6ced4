#include "coordinator/machine.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/overloaded.h"
#include "coordinator/grants.h"

namespace libatoll::coordinator {

Machine::Machine(Settings settings, Ledger ledger)
    : ledger_(std::move(ledger)), roster_(std::move(settings), ledger_, output_) {
  for (int i = 0; i < std::ssize(ledger_.runs); ++i)
    runs_.emplace_back(i, roster_, ledger_, output_);
}

Output Machine::start() {
  // A peer dials a few times in each silence, and may have just begun a dial that gets no answer.
  if (recovery_.active()) output_.timers.push_back({1.25 * roster_.settings().silence, -1});
  return std::exchange(output_, {});
}

Output Machine::on_message(PeerId id, FromPeer message) {
  if (recovery_.active()) {
    recovery_.take(id, std::move(message));
  } else if (!handle(id, std::move(message))) {
    return {};
  }
  return settle();
}

bool Machine::handle(PeerId id, FromPeer message) {
  if (guests_.has(id)) {
    guests_.take(id, std::move(message));
    return true;
  }
  if (std::holds_alternative<Hello>(message) == roster_.has(id)) return false;
  bool eventful = true;
  std::visit(
      Overloaded{
          [&](const Hello& hello) { greet(id, hello); },
          [&](Enter& request) { eventful = enter(id, std::move(request)); },
          [&](const Vote& vote) {
            atomic_.vote(id, vote);
            for (Run& run : runs_) eventful &= !run.vote(id, vote);
          },
          [&](const Withdraw& request) { withdraw(id, request); },
          [&](const Abandon& abandon) { roster_.abandon(id, abandon.at, "its call failed"); },
          [&](const Follow& follow) { roster_.follow(id, follow.peers); },
          [&](const Broken& broken) {
            guests_.dismiss_for(id, broken.peer, Failure::removed, "its host lost the link to it");
            links_.add(id, broken);
          },
          [&](const Summons& summons) { guests_.summon(id, summons); },
          [&](const Expulsion& one) {
            guests_.dismiss_for(id, one.guest, Failure::refused, one.reason);
          },
          [&](const Probe& probe) { links_.answer(id, probe); },
          [&](const Bye& bye) { roster_.remove(id, "it left the group", bye.at); },
          [](const Recap&) {},
      },
      message);
  return eventful;
}

// Such a peer is told at once. By the time that it asked again, the others could be a round
// further.
bool Machine::has_missed_commit(const Recap& recap) const {
  const int run = recap.request->report.run;
  return run >= 0 && run < std::ssize(runs_) && !ledger_.runs[run].lockstep && recap.vote &&
         recap.vote->outcome == Outcome::ok && recap.vote->epoch == ledger_.runs[run].last.epoch;
}

// Those who are back say again what they had said. A round starts anew, from fresh reports.
void Machine::recover() {
  auto [recaps, backlog] = recovery_.finish();
  for (const auto& [id, recap] : recaps) roster_.bring_up_to_date(id, recap.view);
  for (const PeerId id : roster_.view()) {
    if (!recaps.contains(id)) roster_.remove(id, "it did not come back to the coordinator");
  }
  for (const PeerId id : roster_.view()) {
    if (!ledger_.banned.contains(roster_.name(id))) continue;
    roster_.evict(id, Failure::refused, "it was banned");
    recaps.erase(id);
  }
  roster_.send(roster_.view(), Guests{});
  for (Run& run : runs_) run.recover(recaps);
  for (auto& [id, recap] : recaps) {
    handle(id, recap.follow);
    for (const Broken& broken : recap.broken) handle(id, broken);
    if (recap.abandon) handle(id, *recap.abandon);
    if (recap.withdraw) {
      for (Run& run : runs_) run.forget_unheard(id, recap.commit.epoch);
      handle(id, *recap.withdraw);
    }
    if (!recap.request) continue;
    if (recap.request->purpose == Purpose::train && !has_missed_commit(recap)) {
      roster_.send(id, Dismissal{recap.request->ticket, Failure::again});
    } else {
      if (recap.vote) recap.request->report.voted = recap.vote->epoch;
      handle(id, *recap.request);
    }
  }
  atomic_.recover(recaps);
  for (auto& [id, event] : backlog) {
    if (event) {
      handle(id, *std::move(event));
    } else {
      lose(id, "its connection closed");
    }
  }
}

void Machine::lose(PeerId id, const std::string& reason) {
  if (roster_.has(id)) roster_.remove(id, reason);
  if (guests_.has(id)) guests_.remove(id, reason);
}

Output Machine::on_lost(PeerId id, const std::string& reason) {
  recovery_.active() ? recovery_.lose(id) : lose(id, reason);
  return settle();
}

Output Machine::on_timer(int run) {
  run < 0 ? recovery_.expire() : runs_.at(run).on_timer();
  return settle();
}

Output Machine::on_process_ended(const std::string& name) {
  if (guests_.on_process_ended(name)) return settle();
  for (const PeerId id : roster_.named(name)) {
    recovery_.active() ? recovery_.give_up(id) : roster_.remove(id, "its process ended");
  }
  roster_.expect_one_less();
  return settle();
}

// While others train, a newcomer is free at once to build its model and join them. Otherwise it
// waits for a view.
void Machine::greet(PeerId id, const Hello& hello) {
  if (!hello.bans.empty()) return ban(id, hello);
  if (const auto objection = object_to_name(ledger_, hello))
    return roster_.refuse(id, Failure::refused, *objection);
  if (hello.grant.guest) return guests_.greet(id, hello);
  if (const PeerId guest = guests_.named(hello.name); guest != 0)
    guests_.dismiss(guest, Failure::refused, "an owner was given its name");
  if (!roster_.has_slot_for(hello) && roster_.named(hello.name).empty()) guests_.make_room();
  if (!roster_.add(id, hello)) return;
  if (hello.former_slot || std::ranges::any_of(runs_, &Run::alive)) {
    roster_.introduce(id);
  } else {
    roster_.at(id).entry = Enter{};
  }
}

// The answer says "again" for done.
void Machine::ban(PeerId asker, const Hello& hello) {
  if (hello.grant.guest) return roster_.refuse(asker, Failure::refused, "only an owner can ban");
  std::optional<std::string> invite;
  for (const PeerId id : roster_.named(hello.bans)) {
    if (!ledger_.holders.contains(hello.bans)) invite = roster_.at(id).invite;
    roster_.evict(id, Failure::refused, "it was banned");
  }
  if (const PeerId guest = guests_.named(hello.bans); guest != 0)
    guests_.dismiss(guest, Failure::refused, "it was banned");
  const std::string text = ban_name(ledger_, hello.bans, invite);
  output_.store = true;
  roster_.note(true, text);
  roster_.refuse(asker, Failure::again, text);
}

bool Machine::enter(PeerId id, Enter enter) {
  Peer& peer = roster_.at(id);
  const Report& report = enter.report;
  if (peer.entry || enter.purpose > Purpose::train || !(report.weight >= 0) || report.steps < 0 ||
      report.run >= std::ssize(runs_) || report.passed < 0) {
    roster_.evict(id, Failure::error, "it broke the protocol");
    return true;
  }
  // The view that it wants to heal may already have a successor, which is on its way to it.
  if (enter.purpose == Purpose::heal && peer.in_view && enter.at.view != roster_.view_epoch())
    return true;

  const bool in_its_run = report.run < 0 || !runs_[report.run].is_through_with(id);
  const bool allowed = enter.purpose == Purpose::atomic ? peer.in_view : in_its_run;
  const bool uneventful = plain_ && enter.purpose == Purpose::train && report.run >= 0 &&
                          runs_[report.run].is_uneventful(id, report);
  peer.entry = std::move(enter);
  if (!allowed) roster_.dismiss(id, Failure::error, "this peer is no longer among those it calls");
  return !uneventful;
}

void Machine::withdraw(PeerId id, const Withdraw& withdraw) {
  Peer& peer = roster_.at(id);
  // A newcomer may withdraw without having seen the commit that made it a member.
  const auto [ticket, joined] = peer.last_commit;
  const int run = withdraw.run < 0 && ticket + 1 == withdraw.ticket ? joined : withdraw.run;
  if (run >= 0 && run < std::ssize(runs_)) runs_[run].withdraw(id);
  if (peer.wants(Purpose::train)) runs_[run_for(peer)].withdraw(id);
  for (Run& one : runs_) {
    if (one.has_follower(id)) one.withdraw(id);
  }
  roster_.send(id, Dismissal{withdraw.ticket});
  peer.told.clear();
  if (!peer.entry) return;
  // Others may have been told that it waits for them, and only a new view takes that back.
  roster_.abandon(id, withdraw.at, "it was interrupted");
  atomic_.drop(id);
  peer.entry.reset();
}

Output Machine::settle() {
  if (recovery_.active()) {
    if (!recovery_.complete()) return std::exchange(output_, {});
    recover();
  }
  links_.advance([this](PeerId id) {
    return std::ranges::any_of(runs_, [id](const Run& run) { return run.has_member(id); });
  });
  forget_departed();
  std::vector<Gathering> all;
  for (bool changed = true; changed;) {
    roster_.form();
    heal();
    atomic_.advance(links_.settled());

    changed = false;
    auto entrants = entrants_by_run();
    for (int i = 0; i < std::ssize(runs_) && !changed; ++i) {
      if (!runs_[i].alive() && guests_.any_expected()) continue;
      changed = runs_[i].advance(entrants[i], links_.settled());
    }
    if (changed) continue;
    all = gatherings();
    changed = break_deadlock(all);
  }

  for (Gathering& gathering : all) {
    std::erase_if(gathering.missing,
                  [this](PeerId id) { return roster_.at(id).entry.has_value(); });
    roster_.call_in(gathering.entrants, gathering.missing, gathering.what);
  }
  atomic_.call_in();
  guests_.advance(runs_);
  plain_ = all.size() == 1 && roster_.waiting().empty() &&
           std::ranges::all_of(all[0].missing, [this](PeerId id) {
             return roster_.at(id).follows.empty() && !roster_.at(id).told.empty();
           });
  return std::exchange(output_, {});
}

void Machine::forget_departed() {
  for (const PeerId id : output_.disconnect) {
    atomic_.drop(id);
    for (Run& run : runs_) run.forget(id);
  }
}

// A member that waits in any request is as ready for a new view as one that asked for it.
void Machine::heal() {
  if (!links_.settled() || atomic_.open()) return;
  bool wanted = false;
  for (const auto& [id, peer] : roster_.peers()) {
    if (!peer.in_view) continue;
    if (!peer.entry) return;
    wanted |= peer.wants(Purpose::heal);
  }
  if (wanted) roster_.publish(roster_.waiting());
}

// A newcomer belongs to the first run that it has not been through. One that was lost counts only
// if none came after it.
int Machine::run_for(const Peer& peer) {
  if (peer.entry->report.run >= 0) return peer.entry->report.run;
  const int count = static_cast<int>(runs_.size());
  for (int i = peer.entry->report.passed; i < count; ++i) {
    const Run& run = runs_[i];
    if (run.takes(peer.member.id) && (run.alive() || run.finished() || i == count - 1)) return i;
  }
  ledger_.runs.emplace_back().run =
      count == 0 ? ledger_.run_id : fmt::format("{}-{}", ledger_.run_id, count);
  runs_.emplace_back(count, roster_, ledger_, output_);
  return count;
}

std::map<int, std::vector<PeerId>> Machine::entrants_by_run() {
  std::map<int, std::vector<PeerId>> entrants;
  for (const PeerId id : roster_.select([](const Peer& p) { return p.wants(Purpose::train); })) {
    entrants[run_for(roster_.at(id))].push_back(id);
  }
  return entrants;
}

// Only members of the view count: nobody's collective waits for a peer outside it.
std::vector<Machine::Gathering> Machine::gatherings() {
  std::vector<Gathering> all;
  const auto add = [&](std::string what, std::vector<PeerId> entrants,
                       std::vector<PeerId> awaited) {
    std::erase_if(entrants, [this](PeerId id) { return !roster_.at(id).in_view; });
    if (entrants.empty()) return;
    const std::set<PeerId> here(entrants.begin(), entrants.end());
    std::erase_if(awaited, [&](PeerId id) { return here.contains(id); });
    all.push_back({std::move(what), std::move(entrants), std::move(awaited)});
  };
  for (auto& [index, entrants] : entrants_by_run()) {
    if (!runs_[index].open()) add("a round of training", entrants, runs_[index].awaited());
  }
  if (!atomic_.open()) add("atomic()", atomic_.entrants(), roster_.view());
  add("heal()", roster_.select([](auto& p) { return p.wants(Purpose::heal); }), roster_.view());
  return all;
}

// Two gatherings that each wait for the other would wait for ever. The later one gives way. heal()
// is never stuck on peers that wait elsewhere.
bool Machine::break_deadlock(const std::vector<Gathering>& all) {
  const auto blocker = [](const Gathering& waiting, const Gathering& other) -> PeerId {
    const auto found = std::ranges::find_first_of(waiting.missing, other.entrants);
    return found == waiting.missing.end() ? 0 : *found;
  };
  for (auto later = all.begin(); later != all.end(); ++later) {
    if (roster_.at(later->entrants.front()).wants(Purpose::heal)) continue;
    for (auto earlier = all.begin(); earlier != later; ++earlier) {
      const PeerId other = blocker(*later, *earlier);
      if (other == 0 || blocker(*earlier, *later) == 0) continue;
      for (const PeerId id : later->entrants) {
        roster_.dismiss(
            id, Failure::mismatch,
            fmt::format("{} entered {} while {} entered {} and waits for it", roster_.name(id),
                        later->what, roster_.name(other), earlier->what));
      }
      return true;
    }
  }
  return false;
}

}  // namespace libatoll::coordinator
