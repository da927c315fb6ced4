#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/replica.h"
#include "net/frame.h"

// What a follower and its donors say to each other. Each question gets one answer, in order. Both
// have the round that the follower's pieces are of as their epoch, and an index as their part.

namespace libatoll::training {

enum class Says : std::uint8_t {
  // A follower.
  wants_piece,
  wants_result,  ///< A chunk of the result that leads to the next round.
  // A guest, besides.
  wants_summary,  ///< See SharedModel::summary() and ExtraPiece.
  wants_frozen,
  holds,
  bad_update,
  update,  ///< A chunk of its update from that round. These and `holds` get no answer.
  // Its host.
  summary,
  frozen,
  summary_gone,
  // A donor.
  piece,  ///< A range of the shared model, and then of the momentum unless that is all zeros.
  plain_result,
  momentum_result,
  no_result,   ///< That round changed nothing.
  piece_gone,  ///< The part is the round that the donor is at, as in the next.
  result_gone,
};

inline net::Header state_header(Says what, std::int64_t round, std::uint64_t part,
                                std::size_t bytes = 0) {
  return {static_cast<std::uint32_t>(bytes), net::Kind::state, static_cast<std::uint64_t>(round),
          static_cast<std::uint64_t>(what), part};
}

/// Where a piece lies in a replica's state. A result can be applied to a value only together with
/// its momentum, so they travel together.
struct Piece {
  static constexpr std::size_t kHalf = net::kChunkBytes / 2;

  Piece(const kernels::Replica& replica, std::size_t index)
      : shared(index * kHalf),
        momentum(replica.state_bytes() / 2 + shared),
        bytes(std::min(kHalf, replica.state_bytes() - momentum)) {}

  std::size_t shared;
  std::size_t momentum;
  std::size_t bytes;  ///< Of each.
};

/// A piece of the summary, or of a frozen tensor.
struct ExtraPiece {
  static ExtraPiece of(std::uint64_t part) { return {part >> 32, part & 0xffffffff}; }
  static std::size_t count(std::size_t total) {
    return (total + net::kChunkBytes - 1) / net::kChunkBytes;
  }

  std::uint64_t part() const { return tensor << 32 | index; }
  std::size_t offset() const { return index * net::kChunkBytes; }
  std::size_t bytes(std::size_t total) const {
    return std::min(net::kChunkBytes, total - offset());
  }

  std::size_t tensor;
  std::size_t index;
};

inline std::size_t count_pieces(const kernels::Replica& replica) {
  return (replica.state_bytes() / 2 + Piece::kHalf - 1) / Piece::kHalf;
}

}  // namespace libatoll::training
