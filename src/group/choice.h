#pragma once

#include <cstddef>

#include "atoll/tensor.h"
#include "group/team.h"

/// Which of Atoll's own algorithms suits a call of so many bytes on the wire.
namespace libatoll::choice {

/// Whether to send each of `receivers` all the bytes with the opening.
bool goes_with_opening(std::size_t bytes, std::size_t receivers);

/// One that rounds a partial result at every hop is no use for values that are `encoded`.
Algorithm for_allreduce(const Terrain& terrain, std::size_t bytes, bool encoded);
Algorithm for_reduce(const Terrain& terrain, std::size_t bytes);
Algorithm for_broadcast(const Terrain& terrain, std::size_t bytes);

}  // namespace libatoll::choice
