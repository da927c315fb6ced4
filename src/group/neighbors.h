#pragma once

#include <exception>

#include "group/wire.h"

namespace libatoll::neighbors {

/// As collectives::perform, for the neighbor operations. Only the peers at the ends of an edge on
/// which they disagree get an error, and they still serve their other neighbors.
[[nodiscard]] std::exception_ptr perform(Wire& wire, const Call& call);

}  // namespace libatoll::neighbors
