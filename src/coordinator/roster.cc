#include "coordinator/roster.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "coordinator/grants.h"

namespace libatoll::coordinator {
namespace {

constexpr int kMostSlots = 1 << 16;
// Epochs are stored this many ahead, so that most attempts wait for no disk.
constexpr Epoch kEpochsPerStore = 1024;
constexpr std::uint64_t kNever = std::numeric_limits<std::uint64_t>::max();

}  // namespace

Roster::Roster(Settings settings, Ledger& ledger, Output& output)
    : settings_(std::move(settings)), ledger_(ledger), output_(output), epoch_(ledger.epoch_limit) {
  for (const Member& member : ledger_.view.members) {
    if (!ledger_.present.contains(member.id)) continue;
    by_slot_[member.slot] = &(peers_[member.id] = {member, true, true});
  }
  if (peers_.empty()) return;
  slots_used_ = ledger_.view.slots;
  if (peers_.size() < ledger_.view.members.size()) horizon_ = kNever;
}

// An owner's name keeps its slot while it is away, unless another owner finds no other. A guest's
// keeps it only until somebody comes.
std::optional<int> Roster::choose_slot(const Hello& hello) const {
  const int limit = settings_.slots > 0 ? settings_.slots : kMostSlots;
  const auto own = ledger_.slots.find(hello.name);
  if (own != ledger_.slots.end() && own->second < limit && !is_taken(own->second)) {
    return own->second;
  }
  std::set<int> reserved;
  for (const auto& [name, slot] : ledger_.slots) {
    if (!is_a_guests(ledger_, name) || settings_.guests.contains(name)) reserved.insert(slot);
  }
  if (const int former = hello.former_slot.value_or(-1); former >= 0 && former < limit &&
                                                         !hello.grant.guest && !is_taken(former) &&
                                                         !reserved.contains(former)) {
    return former;
  }
  std::optional<int> first_vacant;
  for (int slot = 0; slot < limit; ++slot) {
    if (is_taken(slot)) continue;
    if (!reserved.contains(slot)) return slot;
    if (!first_vacant && !hello.grant.guest) first_vacant = slot;
  }
  return first_vacant;
}

bool Roster::add(PeerId id, const Hello& hello) {
  if (!peers_.empty()) {
    const Member& first = peers_.begin()->second.member;
    if (first.contact.engine != hello.contact.engine) {
      refuse(id, Failure::mismatch,
             fmt::format("this peer uses the {} engine, and {} uses {}", hello.contact.engine,
                         first.name, first.contact.engine));
      return false;
    }
  }
  // Of two processes with one name the newer stays, even when the older wakes and comes back.
  for (const PeerId old : named(hello.name)) {
    const std::string reason = "another peer connected under the name " + hello.name;
    if (hello.former_slot) {
      refuse(id, Failure::refused, removal(reason).reason);
      return false;
    }
    evict(old, Failure::refused, reason);
  }
  std::optional<Member> member = seat(id, hello);
  if (!member) return false;
  Peer& peer = peers_[id];
  peer.member = *std::move(member);
  peer.invite = hello.grant.invite;
  peer.returning = hello.former_slot.has_value();
  by_slot_[peer.member.slot] = &peer;
  welcome(id, false);
  note(false, fmt::format("{} connected, in slot {}", peer.member.name, peer.member.slot));
  return true;
}

// A guest always has a name of its own, by which it can be banned.
std::optional<Member> Roster::lend_slot(PeerId id, const Hello& hello) {
  Hello named = hello;
  for (std::size_t number = ledger_.holders.size(); named.name.empty(); ++number) {
    const std::string name = fmt::format("guest-{}", number);
    if (!ledger_.holders.contains(name) && !ledger_.slots.contains(name) &&
        !ledger_.banned.contains(name)) {
      named.name = name;
    }
  }
  std::optional<Member> member = seat(id, named);
  if (member) lent_.insert(member->slot);
  return member;
}

std::optional<Member> Roster::seat(PeerId id, const Hello& hello) {
  const std::optional<int> slot = choose_slot(hello);
  if (!slot) {
    refuse(id, Failure::refused,
           fmt::format("all {} slots of the run are taken", peers_.size() + lent_.size()));
    return std::nullopt;
  }

  std::string name = hello.name;
  const auto known = ledger_.slots.find(name);
  if (known == ledger_.slots.end() || known->second != *slot) {
    const auto freed =
        std::erase_if(ledger_.slots, [&](auto& held) { return held.second == *slot; });
    if (!name.empty()) ledger_.slots[name] = *slot;
    output_.store |= freed > 0 || !name.empty();
  }
  output_.store |= claim_name(ledger_, name, hello.grant);
  if (name.empty()) {
    name = fmt::format("peer-{}", *slot);
    while (!named(name).empty() || ledger_.slots.contains(name) || ledger_.banned.contains(name))
      name += '+';
  }
  if (!hello.grant.guest) slots_used_ = std::max(slots_used_, *slot + 1);
  return Member{id, name, *slot, hello.contact};
}

int Roster::slots() const {
  if (settings_.slots > 0) return settings_.slots;
  return std::max({settings_.peers + static_cast<int>(settings_.guests.size()), slots_used_,
                   lent_.empty() ? 0 : *lent_.rbegin() + 1});
}

void Roster::welcome(PeerId id, bool resumed) {
  const Member& member = at(id).member;
  send(id, Welcome{id, member.name, member.slot, ledger_.run_id, settings_.silence, resumed});
}

void Roster::bring_up_to_date(PeerId id, Epoch heard) {
  for (const Halt& halt : ledger_.halts) {
    if (halt.cause == Cause::replaced && heard == halt.from.view) send(id, halt);
  }
  if (heard != view_epoch()) send(id, ledger_.view);
  for (const Halt& halt : ledger_.halts) {
    if (halt.cause != Cause::replaced) send(id, halt);
  }
}

void Roster::refuse(PeerId id, Failure failure, const std::string& reason) {
  send(id, Dismissal{0, failure, reason});
  output_.disconnect.push_back(id);
}

void Roster::remove(PeerId id, const std::string& reason, const std::optional<Position>& at) {
  const Peer gone = std::move(peers_.extract(id).mapped());
  by_slot_.erase(gone.member.slot);
  output_.disconnect.push_back(id);
  const std::string& name = gone.member.name;
  note(!at, at ? name + " left" : fmt::format("lost {}: {}", name, reason));
  if (!gone.in_view) return;
  ledger_.present.erase(id);
  ledger_.halts.push_back(
      {in_current_view(at.value_or(Position{})), at ? Cause::left : Cause::died, id, name, reason});
  // One that has said goodbye never comes back, so that need not be stored at once.
  output_.store |= !at || ledger_.present.empty();
  halt(ledger_.halts.back());
  for (const PeerId visitor : visitors()) send_preview(visitor);
}

void Roster::evict(PeerId id, Failure failure, const std::string& reason) {
  send(id, removal(reason, failure));
  remove(id, reason);
}

void Roster::exclude(PeerId id) {
  at(id).in_view = false;
  ledger_.present.erase(id);
  output_.store = true;
  horizon_ = 0;
  introduce(id);
}

std::vector<PeerId> Roster::visitors() const {
  return select([](const Peer& peer) { return peer.visiting; });
}

void Roster::introduce(PeerId id) {
  at(id).visiting = true;
  send(view(), Introduction{at(id).member});
  send_preview(id);
}

View Roster::describe(Epoch epoch, const std::vector<PeerId>& ids) const {
  View view{.epoch = epoch, .slots = slots()};
  for (const PeerId id : ids) view.members.push_back(peers_.at(id).member);
  return view;
}

void Roster::send_preview(PeerId id) {
  send(id, describe(0, select([&](const Peer& p) { return p.in_view || p.member.id == id; })));
}

void Roster::form() {
  if (peers_.empty() || !view().empty()) return;
  const bool returning = std::ranges::any_of(
      peers_, [](auto& p) { return p.second.was_in_view || p.second.returning; });
  // The others may be long gone from a run that has begun, and a peer must be told what became of
  // it.
  const bool begun = !settings_.launched && std::ranges::any_of(ledger_.runs, &Progress::begun);
  if (returning || begun || std::ssize(peers_) + absent_ >= settings_.peers) {
    publish(select([](const Peer&) { return true; }));
  }
}

void Roster::refresh(const std::vector<PeerId>& newcomers) {
  if (stale() || std::ranges::any_of(newcomers, [&](PeerId id) { return !at(id).in_view; })) {
    publish(newcomers);
  }
}

void Roster::publish(const std::vector<PeerId>& newcomers) {
  // Those with an open request will run no more of the old view's collectives. A member without
  // one may be waiting in such a collective, and must start it again in the new view.
  std::uint64_t end = kNever;
  for (const auto& [id, peer] : peers_) {
    if (peer.in_view && peer.entry) end = std::min(end, in_current_view(peer.entry->at).sequence);
  }
  ledger_.halts = {{.from = {view_epoch(), end}, .cause = Cause::replaced}};
  send(select([](const Peer& peer) { return peer.in_view && !peer.entry; }), ledger_.halts[0]);

  for (const PeerId id : newcomers) {
    at(id).in_view = at(id).was_in_view = true;
    at(id).visiting = false;
  }
  const std::vector<PeerId> members = view();
  ledger_.view = describe(next_epoch(), members);
  ledger_.present = {members.begin(), members.end()};
  output_.store = true;
  horizon_.reset();
  for (const PeerId id : members) {
    Peer& peer = at(id);
    peer.told.clear();
    peer.gave_up.reset();
    if (peer.wants(Purpose::heal)) peer.entry.reset();
  }
  View next = ledger_.view;
  for (const PeerId id : visitors()) {
    next.visitors.push_back(at(id).member);
    send_preview(id);
  }
  send(members, std::move(next));
}

Epoch Roster::next_epoch() {
  if (++epoch_ > ledger_.epoch_limit) {
    ledger_.epoch_limit = epoch_ + kEpochsPerStore;
    output_.store = true;
  }
  return epoch_;
}

// A peer that stands in an earlier view has run none of this one's collectives.
Position Roster::in_current_view(Position at) const {
  if (std::exchange(at.view, view_epoch()) == view_epoch()) return at;
  at.sequence = 0;
  for (auto& [id, dealings] : at.with) dealings.collectives = 0;
  return at;
}

void Roster::halt(const Halt& halt) {
  if (halt.from.view == view_epoch()) {
    horizon_ = std::min(horizon_.value_or(halt.from.sequence), halt.from.sequence);
  }
  send(select([&](const Peer& peer) { return peer.in_view && peer.member.id != halt.peer; }), halt);
}

void Roster::abandon(PeerId id, const Position& at, const std::string& detail) {
  Peer& peer = peers_.at(id);
  if (!peer.in_view) return;
  const Halt news{at, Cause::abandoned, id, name(id), detail};
  // One loss makes every peer give up the same collective. Only the first is news to all.
  if (at.view != view_epoch() || !horizon_ || *horizon_ > at.sequence) return halt(news);
  peer.gave_up = news;
  for (const PeerId other : view()) {
    if (peers_.at(other).follows.contains(id)) send(other, news);
  }
}

void Roster::follow(PeerId id, const std::vector<PeerId>& others) {
  std::set<PeerId>& follows = peers_.at(id).follows;
  std::erase_if(follows, [this](PeerId other) { return !has(other); });
  for (const PeerId other : others) {
    if (!has(other) || !follows.insert(other).second) continue;
    if (const auto& news = peers_.at(other).gave_up) send(id, *news);
  }
}

void Roster::call_in(const std::vector<PeerId>& waiting, const std::vector<PeerId>& awaited,
                     const std::string& what) {
  for (const PeerId other : awaited) {
    Peer& peer = peers_.at(other);
    for (const PeerId id : waiting) {
      if (!peer.told.empty() && peer.follows.empty()) break;
      if ((peer.told.empty() || peer.follows.contains(id)) && peer.told.insert(id).second) {
        send(other, Halt{in_current_view(at(id).entry->at), Cause::entered, id, name(id), what});
      }
    }
  }
}

void Roster::send(const std::vector<PeerId>& ids, ToPeer message) {
  if (ids.empty()) return;
  Output::Letter& letter = output_.letters.emplace_back();
  letter.message = std::move(message);
  for (const PeerId id : ids) letter.to.emplace_back(id, 0);
}

void Roster::answer(const std::vector<PeerId>& ids, ToPeer message, bool closes) {
  if (ids.empty()) return;
  send(ids, std::move(message));
  for (auto& [id, ticket] : output_.letters.back().to) {
    Peer& peer = at(id);
    ticket = peer.entry->ticket;
    peer.told.clear();
    if (closes) peer.entry.reset();
  }
}

void Roster::dismiss(PeerId id, Failure failure, const std::string& reason) {
  answer({id}, Dismissal{0, failure, reason}, true);
}

void Roster::begin(const std::vector<PeerId>& ids, Begin begin) {
  answer(ids, std::move(begin), false);
}

void Roster::commit(const std::vector<PeerId>& ids, Commit commit) {
  for (const PeerId id : ids) at(id).last_commit = {at(id).entry->ticket, commit.run};
  answer(ids, std::move(commit), true);
}

}  // namespace libatoll::coordinator
