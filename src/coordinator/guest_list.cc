#include "coordinator/guest_list.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/log.h"
#include "coordinator/grants.h"

namespace libatoll::coordinator {

GuestList::GuestList(Roster& roster, Ledger& ledger, Output& output)
    : roster_(roster), ledger_(ledger), output_(output), expected_(roster.settings().guests) {}

PeerId GuestList::named(const std::string& name) const {
  const auto found =
      std::ranges::find(guests_, name, [](auto& one) { return one.second.member.name; });
  return found != guests_.end() ? found->first : 0;
}

void GuestList::greet(PeerId id, const Hello& hello) {
  const auto refuse = [&](Failure failure, const std::string& why) {
    roster_.refuse(id, failure, why);
  };
  if (hello.contact.engine != "stream")
    return refuse(Failure::refused, "a guest can use only the stream engine");
  if (log::printable(hello.name) != hello.name)
    return refuse(Failure::refused, "a guest's name must be printable, so that it can be banned");
  if (guests_.size() == kMostGuests)
    return refuse(Failure::refused, fmt::format("a run takes at most {} guests", kMostGuests));
  // Many share an invite, so none may push another out. One that comes back may be its own ghost.
  if (named(hello.name) != 0 || !roster_.named(hello.name).empty()) {
    return refuse(hello.former_slot ? Failure::removed : Failure::refused,
                  fmt::format("another peer is connected under the name {}", hello.name));
  }
  std::optional<Member> member = roster_.lend_slot(id, hello);
  if (!member) return;
  // Its host must not be made to dial an address, or to share memory.
  member->contact = {.fingerprint = hello.contact.fingerprint};
  guests_[id].member = *member;
  roster_.send(id, Welcome{id, member->name, member->slot, ledger_.run_id,
                           roster_.settings().silence, false, true});
  roster_.send(id, View{.members = {*member}, .slots = roster_.slots()});
  roster_.note(false,
               fmt::format("the guest {} connected, in slot {}", member->name, member->slot));
}

void GuestList::take(PeerId id, FromPeer message) {
  Guest& guest = guests_.at(id);
  if (auto* entry = std::get_if<Enter>(&message);
      entry != nullptr && entry->purpose == Purpose::train && entry->report.passed >= 0) {
    // What is left on its link of one run must not pass for the next one's.
    if (std::exchange(guest.has_entered, true)) return dismiss(id, Failure::removed, kNextRun);
    expected_.erase(guest.member.name);
    guest.entry = std::move(*entry);
  } else if (const auto* withdraw = std::get_if<Withdraw>(&message)) {
    guest.entry.reset();
    unlodge(guest);
    roster_.send(id, Dismissal{withdraw->ticket});
  } else if (const auto* broken = std::get_if<Broken>(&message)) {
    if (broken->peer == guest.host && guest.host != 0 && !guest.heard_of_end)
      dismiss(id, Failure::removed, "it lost the link to its host");
  } else if (std::holds_alternative<Bye>(message)) {
    remove(id, "it left");
  } else if (!std::holds_alternative<Abandon>(message)) {  // As after a call that it was refused.
    dismiss(id, Failure::refused, "a guest may only download the model and submit updates");
  }
}

void GuestList::unlodge(Guest& guest) {
  if (guest.host != 0) outdated_.insert(std::exchange(guest.host, 0));
}

void GuestList::remove(PeerId id, const std::string& reason) {
  Guest guest = std::move(guests_.extract(id).mapped());
  unlodge(guest);
  roster_.return_slot(guest.member.slot);
  output_.disconnect.push_back(id);
  roster_.note(false, fmt::format("the guest {} is gone: {}", guest.member.name, reason));
}

void GuestList::dismiss(PeerId id, Failure failure, const std::string& reason) {
  roster_.send(id, removal(reason, failure));
  remove(id, reason);
}

void GuestList::make_room() {
  if (!guests_.empty())
    dismiss(guests_.rbegin()->first, Failure::refused, "an owner needs its slot");
}

bool GuestList::on_process_ended(const std::string& name) {
  expected_.erase(name);
  if (const PeerId id = named(name); id != 0) remove(id, "its process ended");
  return roster_.settings().guests.contains(name);
}

void GuestList::summon(PeerId host, const Summons& summons) {
  std::vector<PeerId> ids = summons.guests;
  std::erase_if(ids, [&](PeerId id) { return !has(id) || guests_.at(id).host != host; });
  roster_.send(ids, CallIn{summons.round});
}

void GuestList::dismiss_for(PeerId host, PeerId id, Failure failure, const std::string& reason) {
  if (has(id) && guests_.at(id).host == host && !guests_.at(id).heard_of_end)
    dismiss(id, failure, reason);
}

void GuestList::lodge(PeerId id, const std::deque<Run>& runs) {
  Guest& guest = guests_.at(id);
  int index = guest.entry->report.run >= 0 ? guest.entry->report.run : guest.entry->report.passed;
  while (index < std::ssize(runs) - 1 && !runs[index].alive() && !runs[index].finished()) ++index;
  if (index < std::ssize(runs) && runs[index].finished()) {
    Commit last = ledger_.runs[index].last;
    last.epoch = 0;
    last.released = true;
    return roster_.send(
        id,
        Lodging{std::exchange(guest.entry, {})->ticket, {}, {}, std::move(last), roster_.slots()});
  }
  if (roster_.complete_with(0))
    return dismiss(id, Failure::error, "the processes of all owners have ended");
  if (index >= std::ssize(runs)) return;
  const Progress& progress = ledger_.runs[index];
  const std::optional<std::size_t> room = runs[index].guest_room();
  if (progress.members.empty() || progress.last.epoch == 0 || !room) return;

  std::map<PeerId, std::size_t> loads;
  for (const PeerId member : progress.members) loads[member] = 0;
  std::size_t lodged = 0;
  for (const auto& [other, one] : guests_) {
    if (one.run != index || !loads.contains(one.host)) continue;
    ++loads[one.host];
    ++lodged;
  }
  Member host =
      roster_.at(std::ranges::min_element(loads, {}, [](auto& one) { return one.second; })->first)
          .member;
  if (progress.lockstep || host.contact.engine != "stream")
    return dismiss(id, Failure::refused, "only a DiLoCo run on the stream engine admits guests");
  if (*room == 0) {
    return dismiss(id, Failure::refused,
                   "the run has no defense that withstands a guest beside its owners. With "
                   "defense=Zeno(loss, data) on the owners, it admits any number");
  }
  if (lodged >= *room) {
    return dismiss(id, Failure::refused,
                   fmt::format("the run's defense withstands {} guests, and it has {}. "
                               "Zeno(drop=None) admits any number",
                               *room, lodged));
  }
  guest.host = host.id;
  guest.run = index;
  guest.heard = progress.round;
  outdated_.insert(host.id);
  host.contact.local_socket.clear();
  host.contact.local_token.clear();
  roster_.send(id, Lodging{std::exchange(guest.entry, {})->ticket, std::move(host),
                           runs[index].spec(), progress.last, roster_.slots()});
}

// A run's last members stay until their guests have its last state.
void GuestList::publish(int index) {
  const Progress& progress = ledger_.runs[index];
  // A closing round has the last one's number, and none of its news.
  Commit& last = last_rounds_[index];
  if (last.epoch != progress.last.epoch &&
      (progress.last.counted || last.record.number != progress.round ||
       last.generation != progress.generation || last.run < 0))
    last = progress.last;
  std::vector<PeerId> told;
  std::vector<PeerId> orphans;
  for (auto& [id, guest] : guests_) {
    if (guest.host == 0 || guest.run != index || guest.heard_of_end) continue;
    const bool over = progress.members.empty() && progress.released.contains(guest.host) &&
                      progress.survivors.contains(guest.host);
    if (!over && !progress.members.contains(guest.host)) {
      orphans.push_back(id);
    } else if (guest.heard != progress.round || over) {
      guest.heard = progress.round;
      guest.heard_of_end = over;
      told.push_back(id);
    }
  }
  if (!told.empty()) {
    Bulletin news{last, roster_.slots()};
    news.commit.released = progress.members.empty();
    roster_.send(told, std::move(news));
  }
  for (const PeerId id : orphans) dismiss(id, Failure::removed, "its host has left the run");
}

void GuestList::advance(const std::deque<Run>& runs) {
  for (int index = 0; !guests_.empty() && index < std::ssize(runs); ++index) publish(index);
  std::vector<PeerId> waiting;
  for (const auto& [id, guest] : guests_) {
    if (guest.entry) waiting.push_back(id);
  }
  for (const PeerId id : waiting) lodge(id, runs);
  for (const PeerId host : std::exchange(outdated_, {})) {
    Guests list;
    for (const auto& [id, guest] : guests_) {
      if (guest.host == host) list.members.push_back(guest.member);
    }
    if (roster_.has(host)) roster_.send(host, std::move(list));
  }
}

}  // namespace libatoll::coordinator
