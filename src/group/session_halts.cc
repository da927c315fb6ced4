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

bool Session::applies(const Halt& halt) const {
  if (halt.cause == Cause::entered && withdrawal_ != 0) return false;
  if (halt.from.view == view_.epoch) return halt.from.sequence <= sequence_;
  return halt.cause == Cause::died &&
         std::ranges::find(view_.members, halt.peer, &Member::id) != view_.members.end();
}

void Session::check_halts() const {
  std::vector<const Halt*> found;
  for (const Halt& halt : halts_) {
    if (applies(halt)) found.push_back(&halt);
  }
  if (found.empty()) return;

  const Halt& best = **std::ranges::min_element(found, {}, &Halt::cause);
  if (best.cause == Cause::replaced) throw Replaced{};
  if (best.cause == Cause::entered) {
    throw Mismatch(log::printable(
        fmt::format("{} is in a collective that {} has not called: {} waits for it in {}",
                    welcome_.name, best.name, best.name, best.detail)));
  }
  const Cause worst = std::max(best.cause, Cause::left);
  std::erase_if(found, [worst](const Halt* halt) { return halt->cause > worst; });
  throw_lost(found);
}

void Session::check_present(PeerId id) const {
  for (const Halt& halt : halts_) {
    if (halt.peer == id && halt.cause <= Cause::left) throw_lost({&halt});
  }
}

void Session::require_view() {
  poll();
  adopt_view();
  if (view_.epoch == 0) {
    throw Error(was_in_view_
                    ? "this peer is out of the view since its atomic block failed; call "
                      "heal() on every peer to bring it back"
                    : "this peer connected while the others were training, and has no part "
                      "in collectives until it joins them with DiLoCo or calls heal()");
  }
}

void Session::open_collective() {
  require_view();
  check_halts();
  if (abandoned_) throw Error("an earlier collective did not finish; call heal() on every peer");
}

void Session::abandon_collective() {
  if (!std::exchange(abandoned_, true) && line_) line_->send(Abandon{position()});
}

}  // namespace libatoll
