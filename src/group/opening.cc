#include "group/opening.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "atoll/error.h"
#include "base/bytes.h"
#include "base/hash.h"
#include "base/log.h"
#include "group/transfer.h"

namespace libatoll {
namespace {

constexpr std::size_t kLongestDescription = 256 << 20;

}  // namespace

bool Opening::is_short(const Head& head) {
  return head.description_bytes <= net::kMaxPayload - net::kChunkBytes - sizeof(Head);
}

std::size_t Opening::payload_offset(const Head& head) {
  return (sizeof(Head) + (is_short(head) ? head.description_bytes : 0) + 63) / 64 * 64;
}

Opening::Opening(Wire& wire, const Call& call, Route route, bool faulty, Operation* operation)
    : wire_(wire), own_(description::encode(call)), peers_(wire.size()) {
  if (own_.size() > kLongestDescription) {
    throw std::invalid_argument(
        fmt::format("a call's shapes and keys may take at most {} MiB", kLongestDescription >> 20));
  }
  const bool ragged = description::is_ragged(call.kind);
  const engines::LinkFigures own_links = wire.measure();
  Peer& self = peers_[wire.rank()];
  self.description = own_;
  self.head = {.team = wire.team(),
               .agreement = ragged ? hash(description::encode(call, true)) : hash(own_),
               .description_bytes = own_.size(),
               .round_trip = static_cast<float>(own_links.round_trip),
               .bytes_per_second = static_cast<float>(own_links.bytes_per_second),
               .route = route,
               .faulty = faulty,
               .small = operation != nullptr && operation->is_small(),
               .may_overflow = operation != nullptr && operation->may_overflow()};
  exchange_heads(operation);
  if (const auto apart = std::ranges::find_if(peers_, &Peer::apart); apart != peers_.end()) {
    const std::size_t rank = apart - peers_.begin();
    disagreement_ = fmt::format(
        "peers disagree: {} (rank {}) called {}, and {} (rank {}) called a neighbor operation",
        wire.name(wire.rank()), wire.rank(), description::contrast(call, call).first,
        wire.name(rank), rank);
    return;
  }

  engines::LinkFigures links;
  for (const Peer& peer : peers_) {
    links = worse(links, {peer.head.round_trip, peer.head.bytes_per_second});
  }
  wire.terrain().links = links;

  const auto odd = std::ranges::find_if(
      peers_, [&](const Peer& peer) { return peer.head.agreement != peers_[0].head.agreement; });
  if ((ragged || odd != peers_.end()) && !std::ranges::all_of(peers_, is_short, &Peer::head)) {
    exchange_descriptions();
  }
  if (odd == peers_.end()) return;
  const std::size_t rank = odd - peers_.begin();
  const auto [first, second] = description::contrast(this->call(0), this->call(rank));
  disagreement_ = fmt::format("peers disagree: {} (rank 0) called {}, and {} (rank {}) called {}",
                              wire.name(0), first, wire.name(rank), rank, second);
}

bool Opening::send(std::size_t to, Operation* operation) {
  const Head& head = peers_[wire_.rank()].head;
  Parcel* const payload = head.small != 0 ? operation->payload(to) : nullptr;
  const std::size_t offset = payload_offset(head);
  const std::size_t bytes = payload != nullptr ? payload->bytes() : 0;
  std::byte* room = wire_.reserve(to, offset + bytes);
  if (room == nullptr) return false;
  std::memset(room, 0, offset);
  std::memcpy(room, &head, sizeof(head));
  if (is_short(head)) copy_bytes(room + sizeof(head), own_);
  if (bytes > 0) {
    const std::byte* const data = payload->read(room + offset);
    if (data != room + offset) copy_bytes(room + offset, {data, bytes});
  }
  wire_.send(to, 0, {room, offset + bytes});
  return true;
}

bool Opening::receive(std::size_t from) {
  Peer& peer = peers_[from];
  if (peer.apart) return true;
  const auto frame = wire_.peek(from);
  peer.apart = frame ? frame->part == Wire::kGreeting : wire_.is_turned_away(from);
  if (!frame || peer.apart) return peer.apart;
  wire_.require(frame->bytes.size() >= sizeof(Head), from);
  std::memcpy(&peer.head, frame->bytes.data(), sizeof(Head));
  wire_.require(frame->bytes.size() >= payload_offset(peer.head) &&
                    peer.head.description_bytes <= kLongestDescription,
                from);
  if (peer.head.team != wire_.team()) {
    throw Mismatch(log::printable(fmt::format(
        "{} and {} called collectives of different groups, or one of them is in a data-parallel "
        "backward pass. Both must make these in one order; call heal() on every peer to go on",
        wire_.name(wire_.rank()), wire_.name(from))));
  }
  peer.description =
      frame->bytes.subspan(sizeof(Head), is_short(peer.head) ? peer.head.description_bytes : 0);
  peer.payload = frame->bytes.subspan(payload_offset(peer.head));
  return true;
}

// Sending ahead saves a delay, which only a network has.
void Opening::exchange_heads(Operation* operation) {
  const bool ahead = operation != nullptr && wire_.terrain().links.round_trip > 0;
  peers_[wire_.rank()].sent = true;
  wire_.drive([&] {
    bool sent = true;
    bool received = true;
    for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
      sent &= peers_[rank].sent = peers_[rank].sent || send(rank, operation);
    }
    for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
      received &= rank == wire_.rank() || receive(rank);
    }
    if (sent && received) return Wire::Progress::done;
    return sent && ahead && operation->send_ahead() ? Wire::Progress::some : Wire::Progress::none;
  });
  held_ = true;
}

void Opening::exchange_descriptions() {
  release();
  wire_.advance();
  two_stages_ = true;
  descriptions_.resize(peers_.size());
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
    if (rank == wire_.rank()) continue;
    descriptions_[rank].resize(peers_[rank].head.description_bytes);
    peers_[rank].description = descriptions_[rank];
    outgoing.push_back(Outgoing::of(rank, own_));
    incoming.push_back(Incoming::of(rank, descriptions_[rank]));
  }
  transfer(wire_, outgoing, incoming);
}

Call Opening::call(std::size_t rank) const {
  std::optional<Call> call = description::decode(peers_[rank].description);
  wire_.require(call.has_value(), rank);
  return *std::move(call);
}

const std::byte* Opening::payload(std::size_t rank, std::size_t bytes) const {
  wire_.require(has_payload(rank) && peers_[rank].payload.size() == bytes, rank);
  return peers_[rank].payload.data();
}

std::optional<std::size_t> Opening::faulty() const {
  const auto found = std::ranges::find_if(peers_, [](auto& peer) { return peer.head.faulty != 0; });
  return found == peers_.end() ? std::nullopt : std::optional<std::size_t>(found - peers_.begin());
}

std::size_t Opening::count(Route route) const {
  return std::ranges::count_if(peers_, [&](const Peer& peer) { return peer.head.route == route; });
}

bool Opening::may_overflow() const {
  return std::ranges::any_of(peers_, [](const Peer& peer) { return peer.head.may_overflow != 0; });
}

void Opening::release() {
  if (!std::exchange(held_, false)) return;
  for (std::size_t rank = 0; rank < wire_.size(); ++rank) {
    if (rank != wire_.rank() && !peers_[rank].apart) wire_.release(rank);
  }
}

}  // namespace libatoll
