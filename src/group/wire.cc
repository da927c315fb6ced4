#include "group/wire.h"

#include <fmt/format.h>

#include <algorithm>

#include "atoll/error.h"

namespace libatoll {

Wire::Wire(Session& session)
    : session_(session),
      tag_{.kind = net::Kind::collective,
           .epoch = session.position().view,
           .sequence = session.position().sequence},
      rank_(session.standing().rank) {
  ends_.reserve(session.view().members.size());
  for (const coordinator::Member& member : session.view().members) ends_.push_back({member.id});
}

Wire::Wire(Session& session, const coordinator::Begin& begin)
    : session_(session), tag_{.kind = net::Kind::round, .epoch = begin.epoch} {
  for (const coordinator::PeerId id : begin.participants) ends_.push_back({id});
  rank_ = rank_of(session.self().id);
}

std::size_t Wire::rank_of(coordinator::PeerId id) const {
  const auto found = std::ranges::find(ends_, id, &End::id);
  if (found == ends_.end()) throw Error("the coordinator named a peer that takes no part");
  return found - ends_.begin();
}

std::vector<coordinator::PeerId> Wire::participants() const {
  std::vector<coordinator::PeerId> ids(ends_.size());
  std::ranges::transform(ends_, ids.begin(), &End::id);
  return ids;
}

bool Wire::connect(End& end) {
  if (end.link == nullptr) end.link = session_.link(end.id);
  end.awaited |= end.link == nullptr;
  return end.link != nullptr;
}

std::byte* Wire::reserve(std::size_t to, std::size_t bytes) {
  End& end = ends_[to];
  if (!connect(end)) return nullptr;
  std::byte* room = end.link->reserve(bytes);
  if (room == nullptr) {
    end.awaited = true;
    end.dead |= end.link->closed();
  }
  return room;
}

void Wire::send(std::size_t to, std::uint64_t part, std::span<const std::byte> payload) {
  tag_.bytes = static_cast<std::uint32_t>(payload.size());
  tag_.part = part;
  ends_[to].link->send(tag_, payload.data());
  bytes_sent_ += sizeof(tag_) + payload.size();
}

// Views and attempts draw their epochs from one counter. No round that needs this peer can have
// begun while it is in a plain collective, so there a round's frame is always an old one.
bool Wire::is_stale(const net::Header& header) const {
  if (tag_.kind == net::Kind::collective && header.kind != tag_.kind) return true;
  return std::pair{header.epoch, header.sequence} < std::pair{tag_.epoch, tag_.sequence};
}

std::optional<Wire::Received> Wire::peek(std::size_t from) {
  End& end = ends_[from];
  if (!connect(end)) return std::nullopt;
  const bool closed = end.link->closed();  // Read first: its last frames come before it.
  const std::byte* payload = nullptr;
  const net::Header* header = nullptr;
  while ((header = end.link->peek(&payload)) != nullptr && is_stale(*header)) end.link->release();

  if (header != nullptr && header->epoch == tag_.epoch && header->sequence == tag_.sequence) {
    return Received{header->part, {payload, header->bytes}};
  }
  end.awaited = true;
  end.dead |= closed;
  return std::nullopt;
}

void Wire::require(bool as_expected, std::size_t from) const {
  if (!as_expected) throw Error(name(from) + " sent a frame that does not fit the operation");
}

// Only the coordinator declares a peer lost, so that all peers name the same one.
void Wire::check() const {
  session_.check_halts();
  for (const End& end : ends_) {
    if (end.dead) session_.check_present(end.id);
  }
}

void Wire::drive(const std::function<Progress()>& step) {
  session_.drive(
      [&] {
        const bool in_round = tag_.kind == net::Kind::round;
        if (in_round && session_.has_decision()) throw Superseded{};
        for (End& end : ends_) end.awaited = end.dead = false;
        const Progress progress = step();
        if (progress <= Progress::polling && !in_round) check();
        return progress;
      },
      [this] {
        std::vector<std::string> names;
        for (const End& end : ends_) {
          if (end.awaited) names.push_back(session_.name_of(end.id));
        }
        return names.empty() ? "the GPU" : fmt::format("{}", fmt::join(names, ", "));
      });
}

}  // namespace libatoll
