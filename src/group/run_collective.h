#pragma once

#include <functional>

#include "group/call.h"

namespace libatoll {

/// Runs one plain collective: opens it, checks that the peers agree, and calls `body`. `payload`
/// gives the data that goes with the opening.
///
/// If `make_call` gives nothing, or a call for the device engine that some peer does not ask for,
/// `body` is not called. The caller must then make the call on host memory, as the others do.
void run_collective(Session& session,
                    const std::function<std::optional<Call>(const Wire&)>& make_call,
                    const std::function<std::span<const std::byte>(const Wire&)>& payload,
                    const std::function<void(Wire&, Opening&)>& body);

/// Where each peer's part lies in the result of an all-gather.
struct Gathered {
  Gathered(const Wire& wire, const Opening& opening);

  Shape shape;
  std::vector<std::size_t> offsets;  ///< In bytes, with the total last.

  std::size_t bytes(std::size_t rank) const { return offsets[rank + 1] - offsets[rank]; }
};

}  // namespace libatoll
