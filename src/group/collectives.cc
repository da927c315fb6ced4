#include "group/collectives.h"

#include "atoll/error.h"
#include "base/log.h"
#include "group/device_collectives.h"
#include "group/neighbors.h"

namespace libatoll::collectives {
namespace {

using Kind = Call::Kind;
using Route = Opening::Route;

std::unique_ptr<Operation> make_operation(Wire& wire, const Call& call, const Terms& terms) {
  if (call.kind == Kind::barrier) return nullptr;
  if (call.kind == Kind::broadcast) return make_broadcasting(wire, call);
  if (description::is_ragged(call.kind)) return make_gathering(wire, call);
  return make_reducing(wire, call, terms);
}

std::exception_ptr mismatch(const std::string& text) {
  return std::make_exception_ptr(Mismatch(log::printable(text)));
}

std::exception_ptr invalid(const std::string& fault) {
  return fault.empty() ? nullptr : std::make_exception_ptr(std::invalid_argument(fault));
}

// Gives nothing if the call must be made again on host memory, as some peer's has to be.
std::optional<std::exception_ptr> attempt(Wire& wire, const Call& call, const Terms& terms,
                                          bool may_use_device) {
  // A fault counts only once all peers are known to have made the same call, so that a call that is
  // wrong on one of them is a Mismatch on all.
  const std::string fault = description::fault_in(call, wire.size());
  const Route route =
      may_use_device && fault.empty() ? on_device::route_of(wire, call, terms) : Route::host;
  const auto operation =
      route == Route::host && fault.empty() ? make_operation(wire, call, terms) : nullptr;
  Opening opening(wire, call, route, !fault.empty(), operation.get());

  if (!opening.disagreement().empty()) return mismatch(opening.disagreement());
  if (!fault.empty()) return invalid(fault);
  if (const auto rank = opening.faulty()) {
    return mismatch(fmt::format("the call is wrong on {}: {}", wire.name(*rank),
                                description::fault_in(opening.call(*rank), wire.size())));
  }
  const std::size_t on_host = opening.count(Route::host);
  if (on_host == wire.size()) return operation ? invalid(operation->finish(opening)) : nullptr;
  if (on_host == 0 && on_device::perform(wire, call, terms, opening)) return nullptr;
  return std::nullopt;
}

}  // namespace

std::exception_ptr perform(Wire& wire, const Call& call, const Terms& terms) {
  if (description::is_among_neighbors(call.kind)) return neighbors::perform(wire, call);
  for (bool first = true;; first = false) {
    const std::optional<std::exception_ptr> outcome = attempt(wire, call, terms, first);
    wire.advance();
    if (outcome) return *outcome;
  }
}

void run(Session& session, Team& team, const std::function<std::exception_ptr(Wire&)>& body) {
  std::exception_ptr error;
  while (true) {
    try {
      session.open_collective(team);
      Wire wire(session, team);
      error = body(wire);
      break;
    } catch (const Session::Replaced&) {
      session.await_view();
    } catch (...) {
      session.abandon_collective();
      throw;
    }
  }
  session.complete_collective(team);
  if (error) std::rethrow_exception(error);
}

}  // namespace libatoll::collectives
