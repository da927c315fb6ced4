#include "group/meeting.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/bytes.h"
#include "base/hash.h"

namespace libatoll::neighbors {
namespace {

constexpr double kNoEdge = std::numeric_limits<double>::quiet_NaN();
constexpr std::size_t kLongestPart = 256 << 20;

std::string label_of(const Neighbors& neighbors) {
  std::string label = neighbors.graph ? neighbors.graph->description() : "its own neighbors";
  if (neighbors.graph && neighbors.graph->varies() && neighbors.step) {
    label += " at step " + std::to_string(*neighbors.step);
  }
  return neighbors.two_level ? label + " between hosts" : label;
}

std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace

Agreement::Agreement(const Call& call)
    : call_(call), description_(description::encode(call)), label_(label_of(call.neighbors)) {
  if (description_.size() > kLongestPart) {
    throw std::invalid_argument(
        fmt::format("a call's shapes and keys may take at most {} MiB", kLongestPart >> 20));
  }
  const std::uint64_t seed = hash(std::as_bytes(std::span{label_}));
  digest_ = description::is_ragged(call.kind) ? hash(description::encode(call, true), seed)
                                              : hash(description_, seed);
}

Meeting::Meeting(Wire& wire, const Agreement& agreement, std::span<const Partner> partners,
                 Parcel& input, std::string failure)
    : wire_(wire),
      agreement_(agreement),
      input_(input),
      pieces_(failure.empty() ? input.cut() : std::vector<Parcel::Piece>{}),
      sides_(partners.size()),
      failure_(std::move(failure)),
      has_failed_(!failure_.empty()),
      head_{.team = wire.team(),
            .digest = agreement.digest(),
            .pieces = pieces_.size(),
            .description_bytes = agreement.description().size(),
            .label_bytes = agreement.label().size(),
            .failure_bytes = failure_.size()} {
  for (std::size_t i = 0; i < sides_.size(); ++i) static_cast<Partner&>(sides_[i]) = partners[i];
  greeting_.resize(sizeof(Head) + head_.description_bytes + head_.label_bytes + failure_.size());
  std::byte* end = greeting_.data() + sizeof(Head);
  for (const std::span<const std::byte> part :
       {agreement.description(), std::as_bytes(std::span{agreement.label()}),
        std::as_bytes(std::span{failure_})}) {
    copy_bytes(end, part);
    end += part.size();
  }

  wire.drive([this] {
    bool moved = false;
    for (Side& side : sides_) moved |= !side.greeted && tell(side);
    moved |= send_pieces();
    for (Side& side : sides_) moved |= !side.answered && hear(side);
    if (std::ranges::all_of(sides_, [](auto& side) { return side.greeted && side.answered; })) {
      return Wire::Progress::done;
    }
    return moved ? Wire::Progress::some : Wire::Progress::none;
  });
}

bool Meeting::tell(Side& side) {
  const std::size_t bytes = std::min(net::kChunkBytes, greeting_.size() - side.told);
  if (wire_.reserve(side.rank, bytes) == nullptr) return false;
  head_.takes = side.takes.value_or(kNoEdge);
  head_.gives = side.gives.value_or(kNoEdge);
  std::memcpy(greeting_.data(), &head_, sizeof(Head));
  wire_.send(side.rank, Wire::kGreeting, std::span{greeting_}.subspan(side.told, bytes));
  side.told += bytes;
  side.greeted = side.told == greeting_.size();
  return true;
}

bool Meeting::hear(Side& side) {
  const auto frame = wire_.peek(side.rank);
  if (!frame && !wire_.is_turned_away(side.rank) && !wire_.is_left_behind(side.rank)) return false;
  if (!frame || frame->part != Wire::kGreeting) {
    side.greeted |= !frame || side.told > 0;  // It reads no more than a first frame.
    answer(side,
           fmt::format("{} called {} on {}, with {} as a neighbor, which {}", who(wire_.rank()),
                       description::contrast(agreement_.call(), agreement_.call()).first,
                       agreement_.label(), who(side.rank),
                       frame ? "called a collective of all peers"
                             : "made its call without it. Their topologies, steps or partners "
                               "differ, or the call was wrong there"));
    return true;
  }

  std::span<const std::byte> greeting = frame->bytes;
  if (!side.heard.empty() || greeting.size() == net::kChunkBytes) {
    side.heard.insert(side.heard.end(), greeting.begin(), greeting.end());
    greeting = side.heard;
  }
  Head head;
  wire_.require(greeting.size() >= sizeof(Head), side.rank);
  std::memcpy(&head, greeting.data(), sizeof(Head));
  const std::size_t whole =
      sizeof(Head) + head.description_bytes + head.label_bytes + head.failure_bytes;
  wire_.require(
      std::max({head.description_bytes, head.label_bytes, head.failure_bytes}) <= kLongestPart &&
          (greeting.size() == whole || (greeting.size() < whole && !side.heard.empty())),
      side.rank);
  if (greeting.size() == whole) judge(side, greeting);
  wire_.release(side.rank);
  return true;
}

// Both ends of an edge must come to the same verdict.
void Meeting::judge(Side& side, std::span<const std::byte> greeting) {
  Head theirs;
  std::memcpy(&theirs, greeting.data(), sizeof(Head));
  const auto texts = greeting.subspan(sizeof(Head) + theirs.description_bytes);
  const auto their_call = [&] {
    auto call = description::decode(greeting.subspan(sizeof(Head), theirs.description_bytes));
    wire_.require(call.has_value(), side.rank);
    return *std::move(call);
  };

  if (theirs.team != head_.team) {
    return answer(side, fmt::format("{} and {} called neighbor operations of different groups",
                                    wire_.name(wire_.rank()), wire_.name(side.rank)));
  }
  if (theirs.digest != head_.digest) {
    const auto [own, other] = description::contrast(agreement_.call(), their_call());
    return answer(side, fmt::format("{} called {} on {}, and {} called {} on {}", who(wire_.rank()),
                                    own, agreement_.label(), who(side.rank), other,
                                    text_of(texts.first(theirs.label_bytes))));
  }
  if (theirs.failure_bytes > 0 || has_failed_) {
    if (failure_.empty()) failure_ = text_of(texts.subspan(theirs.label_bytes));
    side.answered = true;
    return;
  }
  answer(side, dispute_of_edges(side, theirs));
  if (!side.agrees || !side.takes) return;
  side.pieces = theirs.pieces;
  if (!agreement_.has_topology()) side.factor = theirs.gives;
  if (description::is_ragged(agreement_.call().kind)) side.arrays = their_call().in;
}

std::string Meeting::dispute_of_edges(const Side& side, const Head& theirs) const {
  const auto dispute = [&](std::size_t from, double gives, std::size_t to,
                           double takes) -> std::string {
    if (std::isnan(gives) && std::isnan(takes)) return {};
    if (std::isnan(gives)) {
      return fmt::format("{} takes values from {}, which gives it none", who(to), who(from));
    }
    if (std::isnan(takes)) {
      return fmt::format("{} gives values to {}, which takes none from it", who(from), who(to));
    }
    if (!agreement_.has_topology() || std::abs(gives - takes) <= 1e-6) return {};
    return fmt::format(
        "the edge from {} to {} weighs {:.6g} on the first, and {:.6g} on the second", who(from),
        who(to), gives, takes);
  };
  const std::size_t self = wire_.rank();
  std::string found = dispute(self, side.gives.value_or(kNoEdge), side.rank, theirs.takes);
  return found.empty() ? dispute(side.rank, theirs.gives, self, side.takes.value_or(kNoEdge))
                       : found;
}

// The lowest rank is named, so that the error does not depend on who was quicker.
void Meeting::answer(Side& side, std::string dispute) {
  side.answered = true;
  side.agrees = dispute.empty();
  if (side.agrees || has_failed_ || (!failure_.empty() && disputed_ < side.rank)) return;
  failure_ = "peers disagree: " + std::move(dispute);
  disputed_ = side.rank;
}

std::string Meeting::who(std::size_t rank) const {
  return fmt::format("{} (rank {})", wire_.name(rank), rank);
}

bool Meeting::owes(const Side& side) const {
  return side.gives && side.sent < pieces_.size() && (side.agrees || !side.answered);
}

bool Meeting::has_sent(std::size_t piece) const {
  return std::ranges::none_of(sides_, [&](auto& side) { return owes(side) && side.sent <= piece; });
}

bool Meeting::send_pieces() {
  bool moved = false;
  for (Side& side : sides_) {
    if (!side.greeted || !owes(side)) continue;
    const Parcel::Piece& piece = pieces_[side.sent];
    std::byte* const room = wire_.reserve(side.rank, piece.bytes);
    if (room == nullptr) continue;
    wire_.send(side.rank, ++side.sent, {input_.read(piece, room), piece.bytes});
    moved = true;
  }
  return moved;
}

const std::byte* Meeting::peek(Side& side, std::size_t bytes) {
  const auto frame = wire_.peek(side.rank);
  if (!frame) return nullptr;
  wire_.require(frame->part == side.received + 1 && frame->bytes.size() == bytes, side.rank);
  return frame->bytes.data();
}

void Meeting::release(Side& side) {
  wire_.release(side.rank);
  ++side.received;
}

void Meeting::finish(const std::function<Wire::Progress()>& receive) {
  using enum Wire::Progress;
  wire_.drive([&] {
    const Wire::Progress received = receive();
    const bool sent = send_pieces();
    if (received == done && has_sent(pieces_.size())) return done;
    return sent || received == some ? some : none;
  });
}

void Meeting::finish_and_discard() {
  finish([this] {
    auto progress = Wire::Progress::none;
    bool all = true;
    for (Side& side : sides_) {
      if (side.received < side.pieces && wire_.peek(side.rank)) {
        release(side);
        progress = Wire::Progress::some;
      }
      all &= side.received == side.pieces;
    }
    return all ? Wire::Progress::done : progress;
  });
}

}  // namespace libatoll::neighbors
