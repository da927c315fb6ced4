#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "atoll/call.h"

/// A call without its data, as peers tell it to each other.
namespace libatoll::description {

using Bytes = std::vector<std::byte>;

/// Whether the length of axis 0 may differ by peer.
constexpr bool is_ragged(Call::Kind kind) {
  return kind == Call::Kind::allgather || kind == Call::Kind::alltoall ||
         kind == Call::Kind::neighbor_allgather;
}
constexpr bool is_among_neighbors(Call::Kind kind) {
  return kind == Call::Kind::neighbor_allreduce || kind == Call::Kind::neighbor_allgather;
}

/// With `shared_only`, leaves out what may differ by peer.
Bytes encode(const Call& call, bool shared_only = false);
/// Its arrays have no memory. Gives nothing for bytes that encode() did not make.
std::optional<Call> decode(std::span<const std::byte> bytes);

/// Both calls as a user would have written them, showing where they first differ.
std::pair<std::string, std::string> contrast(const Call& one, const Call& other);
std::string describe(const TensorView& array);

/// Why a collective among so many peers is wrong in itself, or nothing.
std::string fault_in(const Call& call, std::size_t peers);

}  // namespace libatoll::description
