#pragma once

#include <exception>
#include <functional>

#include "atoll/call.h"
#include "group/operations.h"

/// The collectives, as Group describes them. The caller drives the session.
namespace libatoll::collectives {

/// Makes a call among the peers of a wire, and leaves that at a new stage. If the call is wrong on
/// any of them, all end in step, having written nothing, and each gets its error back.
[[nodiscard]] std::exception_ptr perform(Wire& wire, const Call& call, const Terms& terms = {});

/// Runs `body` as the team's next plain collective, and throws the error that it gives. If `body`
/// itself throws, the others are told, and the group must heal.
void run(Session& session, Team& team, const std::function<std::exception_ptr(Wire&)>& body);

}  // namespace libatoll::collectives
