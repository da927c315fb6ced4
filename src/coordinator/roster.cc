#include "coordinator/roster.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <utility>

namespace libatoll::coordinator {
namespace {

constexpr std::size_t kLongestName = 128;
constexpr int kMostSlots = 1 << 16;
// Epochs are stored this many ahead, so that most attempts wait for no disk.
constexpr Epoch kEpochsPerStore = 1024;

}  // namespace

// A name keeps its slot while it is away, unless a newcomer finds no other.
std::optional<int> Roster::choose_slot(const std::string& name) const {
  const int limit = settings_.slots > 0 ? settings_.slots : kMostSlots;
  const auto own = ledger_.slots.find(name);
  if (own != ledger_.slots.end() && own->second < limit && !by_slot_.contains(own->second)) {
    return own->second;
  }
  std::set<int> reserved;
  for (const auto& [holder, slot] : ledger_.slots) reserved.insert(slot);
  std::optional<int> first_vacant;
  for (int slot = 0; slot < limit; ++slot) {
    if (by_slot_.contains(slot)) continue;
    if (!reserved.contains(slot)) return slot;
    if (!first_vacant) first_vacant = slot;
  }
  return first_vacant;
}

bool Roster::add(PeerId id, const Hello& hello) {
  if (hello.name.size() > kLongestName) {
    refuse(id, Failure::refused, fmt::format("a name may have at most {} bytes", kLongestName));
    return false;
  }
  if (!peers_.empty()) {
    const Member& first = peers_.begin()->second.member;
    if (first.contact.engine != hello.contact.engine) {
      refuse(id, Failure::mismatch,
             fmt::format("this peer uses the {} engine, and {} uses {}", hello.contact.engine,
                         first.name, first.contact.engine));
      return false;
    }
  }
  for (const PeerId old : named(hello.name)) {
    evict(old, Failure::refused, "another peer connected under the name " + hello.name);
  }
  const std::optional<int> slot = choose_slot(hello.name);
  if (!slot) {
    refuse(id, Failure::refused, fmt::format("all {} slots of the run are taken", peers_.size()));
    return false;
  }

  std::string name = hello.name;
  const auto known = ledger_.slots.find(name);
  if (known == ledger_.slots.end() || known->second != *slot) {
    const auto freed =
        std::erase_if(ledger_.slots, [&](auto& held) { return held.second == *slot; });
    if (!name.empty()) ledger_.slots[name] = *slot;
    output_.store |= freed > 0 || !name.empty();
  }
  if (name.empty()) {
    name = fmt::format("peer-{}", *slot);
    while (!named(name).empty() || ledger_.slots.contains(name)) name += '+';
  }

  Peer& peer = peers_[id];
  peer.member = {.id = id, .name = name, .slot = *slot, .contact = hello.contact};
  by_slot_[*slot] = &peer;
  slots_used_ = std::max(slots_used_, *slot + 1);
  send(id, Welcome{id, name, *slot, ledger_.run_id, settings_.silence});
  output_.notes.push_back({false, fmt::format("{} connected, in slot {}", name, *slot)});
  return true;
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
  output_.notes.push_back({!at, at ? name + " left" : fmt::format("lost {}: {}", name, reason)});
  if (gone.in_view) {
    halt({in_current_view(at.value_or(Position{})), at ? Cause::left : Cause::died, id, name,
          reason});
  }
}

void Roster::evict(PeerId id, Failure failure, const std::string& reason) {
  send(id, removal(reason, failure));
  remove(id, reason);
}

void Roster::exclude(PeerId id) {
  at(id).in_view = false;
  horizon_ = 0;
  send_preview(id);
}

View Roster::describe(Epoch epoch, const std::vector<PeerId>& ids) const {
  View view{.epoch = epoch, .slots = std::max(settings_.peers, slots_used_)};
  if (settings_.slots > 0) view.slots = settings_.slots;
  for (const PeerId id : ids) view.members.push_back(peers_.at(id).member);
  return view;
}

void Roster::send_preview(PeerId id) {
  send(id, describe(0, select([&](const Peer& p) { return p.in_view || p.member.id == id; })));
}

void Roster::form() {
  if (peers_.empty() || !view().empty()) return;
  const bool returning = std::ranges::any_of(peers_, [](auto& p) { return p.second.was_in_view; });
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
  std::uint64_t end = std::numeric_limits<std::uint64_t>::max();
  for (const auto& [id, peer] : peers_) {
    if (peer.in_view && peer.entry) end = std::min(end, in_current_view(peer.entry->at).sequence);
  }
  for (const PeerId id : select([](const Peer& peer) { return peer.in_view && !peer.entry; })) {
    send(id, Halt{.from = {view_epoch_, end}, .cause = Cause::replaced});
  }

  for (const PeerId id : newcomers) at(id).in_view = at(id).was_in_view = true;
  view_epoch_ = next_epoch();
  horizon_.reset();
  const View next = describe(view_epoch_, view());
  for (const Member& member : next.members) {
    Peer& peer = at(member.id);
    peer.told.clear();
    peer.gave_up.reset();
    if (peer.wants(Purpose::heal)) peer.entry.reset();
    send(member.id, next);
  }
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
  if (std::exchange(at.view, view_epoch_) == view_epoch_) return at;
  at.sequence = 0;
  for (auto& [id, dealings] : at.with) dealings.collectives = 0;
  return at;
}

void Roster::halt(const Halt& halt) {
  if (halt.from.view == view_epoch_) {
    horizon_ = std::min(horizon_.value_or(halt.from.sequence), halt.from.sequence);
  }
  for (const PeerId id : view()) {
    if (id != halt.peer) send(id, halt);
  }
}

void Roster::abandon(PeerId id, const Position& at, const std::string& detail) {
  Peer& peer = peers_.at(id);
  if (!peer.in_view) return;
  const Halt news{at, Cause::abandoned, id, name(id), detail};
  // One loss makes every peer give up the same collective. Only the first is news to all.
  if (at.view != view_epoch_ || !horizon_ || *horizon_ > at.sequence) return halt(news);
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

void Roster::dismiss(PeerId id, Failure failure, const std::string& reason) {
  send(id, Dismissal{at(id).entry->ticket, failure, reason});
  at(id).entry.reset();
  at(id).told.clear();
}

void Roster::begin(PeerId id, Begin begin) {
  begin.ticket = at(id).entry->ticket;
  at(id).told.clear();
  send(id, std::move(begin));
}

void Roster::commit(PeerId id, Commit commit) {
  commit.ticket = at(id).entry->ticket;
  at(id).last_commit = {commit.ticket, commit.run};
  at(id).entry.reset();
  at(id).told.clear();
  send(id, std::move(commit));
}

}  // namespace libatoll::coordinator
