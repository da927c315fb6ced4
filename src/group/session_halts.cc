// When a plain collective cannot go on, and what the caller is told.

#include <fmt/format.h>

#include <algorithm>

#include "atoll/error.h"
#include "base/log.h"
#include "group/session.h"

namespace libatoll {

using namespace coordinator;

namespace {

[[noreturn]] void throw_lost(const std::vector<const Halt*>& halts) {
  std::vector<std::string> names;
  std::vector<std::string> parts;
  for (const Halt* halt : halts) {
    names.push_back(halt->name);
    parts.push_back(fmt::format("{} ({})", halt->name, halt->detail));
  }
  throw PeerLost(log::printable(fmt::format("lost {}; call heal() on the others to go on",
                                            fmt::join(parts, " and "))),
                 std::move(names));
}

}  // namespace

Dealings Session::dealings_of(const Halt& halt) const {
  const auto found = halt.from.with.find(welcome_.id);
  return found != halt.from.with.end() ? found->second : Dealings{};
}

std::uint64_t Session::sequence_with(PeerId id) const {
  const auto found = dealings_.find(id);
  return sequence_ + (found != dealings_.end() ? found->second.collectives : 0);
}

void Session::follow(std::span<const PeerId> ids) {
  Follow news;
  for (const PeerId id : ids) {
    if (id != welcome_.id && followed_.insert(id).second) news.peers.push_back(id);
  }
  if (!news.peers.empty()) line_->send(std::move(news));
}

// A subgroup learns of a new view from its members' frames, since only they know how far it is.
bool Session::applies(const Halt& halt, const Team& team) const {
  if (halt.cause == Cause::entered && withdrawal_ != 0) return false;
  const bool current = halt.from.view == view_.epoch;
  if (current && team.whole()) return halt.from.sequence <= sequence_;
  if (std::ranges::count(team.members(), halt.peer) == 0) return false;
  return halt.cause == Cause::died ||
         (current &&
          halt.from.sequence + dealings_of(halt).collectives <= sequence_with(halt.peer));
}

// A peer that heals after a loss or a timeout is not at fault, and the caller should do as it does.
void Session::raise_entered(const Halt& halt, std::string_view doing) const {
  std::vector<const Halt*> losses;
  for (const Halt& other : halts_) {
    if (other.cause == Cause::died) losses.push_back(&other);
  }
  for (const Halt* other = halts_.data(); other != &halt && losses.empty(); ++other) {
    if (other->cause == Cause::abandoned) losses.push_back(other);
  }
  if (!losses.empty()) throw_lost(losses);
  throw Mismatch(log::printable(fmt::format("{} {}: {} waits for it in {}", welcome_.name,
                                            fmt::format(fmt::runtime(doing), halt.name), halt.name,
                                            halt.detail)));
}

void Session::check_halts(const Team& team) const {
  std::vector<const Halt*> found;
  for (const Halt& halt : halts_) {
    if (applies(halt, team)) found.push_back(&halt);
  }
  if (found.empty()) return;

  const Halt& best = **std::ranges::min_element(found, {}, &Halt::cause);
  if (best.cause == Cause::replaced) throw Replaced{};
  if (best.cause == Cause::entered)
    raise_entered(best, "is in a collective that {} has not called");
  const Cause worst = std::max(best.cause, Cause::left);
  std::erase_if(found, [worst](const Halt* halt) { return halt->cause > worst; });
  throw_lost(found);
}

void Session::check_sender(PeerId id, std::uint64_t received, bool blocked) const {
  for (const Halt& halt : halts_) {
    if (halt.peer != id || dealings_of(halt).messages > received) continue;
    if (halt.cause <= Cause::left) throw_lost({&halt});
    if (halt.cause == Cause::entered && blocked && withdrawal_ == 0 && !in_flight) {
      raise_entered(halt, "waits for a message that {} has not sent");
    }
  }
}

bool Session::has_entered(PeerId id) const {
  return std::ranges::any_of(
      halts_, [id](const Halt& halt) { return halt.peer == id && halt.cause == Cause::entered; });
}

void Session::check_present(PeerId id) const {
  for (const Halt& halt : halts_) {
    if (halt.peer == id && halt.cause <= Cause::left) throw_lost({&halt});
  }
}

bool Session::has_left_after(PeerId id) const {
  return std::ranges::any_of(halts_, [&](const Halt& halt) {
    return halt.peer == id && halt.cause == Cause::left && halt.from.view == view_.epoch &&
           halt.from.sequence + dealings_of(halt).collectives > sequence_with(id);
  });
}

void Session::require_view() {
  poll();
  adopt_view();
  require_membership();
}

void Session::require_owner() const {
  if (is_guest()) {
    throw Refused(
        "this peer is a guest, which has no rank and no part in collectives or data parallel. It "
        "can train with DiLoCo");
  }
}

void Session::require_membership() const {
  require_owner();
  if (scoring) throw Error("Zeno's loss and data must not call the group");
  if (view_.epoch == 0) {
    throw Error(was_in_view_
                    ? "this peer is out of the view, since its atomic block failed or it was "
                      "removed; call heal() on every peer to bring it back"
                    : "this peer connected while the others were training, and has no part "
                      "in collectives until it joins them with DiLoCo or calls heal()");
  }
}

void Session::open_collective(const Team& team) {
  require_view();
  if (!team.whole()) follow(team.members());
  check_halts(team);
  if (abandoned_) throw Error("an earlier collective did not finish; call heal() on every peer");
}

void Session::complete_collective(const Team& team) {
  if (team.whole()) return void(++sequence_);
  for (const PeerId id : team.members()) ++dealings_[id].collectives;
}

void Session::abandon_collective() {
  if (!std::exchange(abandoned_, true) && line_) line_->send(Abandon{position()});
}

}  // namespace libatoll
