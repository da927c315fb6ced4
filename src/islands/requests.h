#pragma once

#include "islands/intercom.h"

// What an island's ranks ask of each other.

namespace libatoll::islands {

enum class Op : std::uint8_t {
  // Of a Depot. These are about `count` bytes of the asker's shard of a tensor, from value `at`.
  put,
  get,
  get_shared,
  // These are about addresses.
  read_mirror,
  write_mirror,
  // These are about a copy of the parts' state and feedback, for a checkpoint.
  make_copy,
  read_copy,
  drop_copy,
  // This is for the whole model, and those after it are a Replica's, on its part of a fragment.
  divide,
  capture,
  restore,
  moved,
  swap_in,
  swap_out,
  freeze,
  land,
  begin,
  encode,
  combine,
  result,
  receive,
  result_is_safe,
  apply,
  fingerprint,
  verify,
  read_state,
  write_state,
  settle_feedback,
  write_feedback,
  // Of Shards, about the asked rank's own.
  read_own,
  write_own,
  // Of a Bridge.
  open_bridge,
  meet,
  bridge_state,
  exchange,
  halt,
  // Of the Crossing.
  exchanged,
};

inline Request request(Op op, std::size_t of = 0, std::uint64_t at = 0, std::uint64_t count = 0,
                       Bytes payload = {}) {
  return {static_cast<std::uint8_t>(op), static_cast<std::uint32_t>(of), at, count, payload};
}

/// Calls visit(offset, piece) for pieces that each fit an answer.
template <class Span, class Visit>
void for_each_piece(Span bytes, Visit visit) {
  for (std::size_t offset = 0; offset < bytes.size(); offset += net::kChunkBytes)
    visit(offset, bytes.subspan(offset, std::min(net::kChunkBytes, bytes.size() - offset)));
}

}  // namespace libatoll::islands
