#include "group/wire.h"

#include <fmt/format.h>

#include <algorithm>

#include "atoll/error.h"

namespace libatoll {

namespace {

// A plain collective has at most this many stages. An empty frame in the last turns a peer away.
constexpr std::uint64_t kStages = 256;

void turn_away_peer(Session& session, coordinator::PeerId id, Port& port) {
  const coordinator::Epoch view = session.view().epoch;
  const auto& left_out = session.strays.left_out;
  const std::uint64_t over = session.sequence_with(id) + (left_out && left_out(id) ? 1 : 0);
  for (const net::Header* header; (header = port.front()) != nullptr; port.release()) {
    if (header->kind != net::Kind::collective) {
      if (!left_out) return;  // Only within a collective is a round's frame known to be old.
      continue;
    }
    if (std::pair{header->epoch, header->sequence / kStages} >= std::pair{view, over}) return;
    const bool opens =
        header->sequence % kStages == 0 && (header->part == 0 || header->part == Wire::kGreeting);
    if (header->epoch != view || !opens) continue;
    const net::Header answer{
        .kind = net::Kind::collective, .epoch = view, .sequence = header->sequence + kStages - 1};
    const std::byte* const room = port.link().reserve(0);
    if (room == nullptr) return;
    port.link().send(answer, room);
  }
}

}  // namespace

void Wire::turn_away(Session& session) {
  if (session.view().epoch == 0) return;
  for (const coordinator::PeerId id : session.everyone()->members()) {
    Port* const port = id != session.self().id ? session.port(id) : nullptr;
    if (port != nullptr) turn_away_peer(session, id, *port);
  }
}

Wire::Wire(Session& session, Team& team)
    : session_(session),
      team_(&team),
      tag_{.kind = net::Kind::collective, .epoch = session.view().epoch},
      rank_(team.rank) {
  ends_.reserve(team.members().size());
  for (const coordinator::PeerId id : team.members()) {
    ends_.push_back({id, session.sequence_with(id) * kStages});
  }
}

Wire::Wire(Session& session, const coordinator::Begin& begin)
    : session_(session),
      terrain_(session.view(), begin.participants),
      tag_{.kind = net::Kind::round, .epoch = begin.epoch} {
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
  if (end.port == nullptr) end.port = session_.port(end.id);
  end.awaited |= end.port == nullptr;
  return end.port != nullptr;
}

engines::LinkFigures Wire::measure() {
  engines::LinkFigures worst;
  for (std::size_t rank = 0; rank < size(); ++rank) {
    if (rank != rank_ && connect(ends_[rank]))
      worst = worse(worst, ends_[rank].port->link().figures());
  }
  return worst;
}

std::byte* Wire::reserve(std::size_t to, std::size_t bytes) {
  End& end = ends_[to];
  if (!connect(end)) return nullptr;
  std::byte* room = end.port->link().reserve(bytes);
  if (room == nullptr) {
    end.awaited = true;
    end.dead |= end.port->link().closed();
  }
  return room;
}

void Wire::send(std::size_t to, std::uint64_t part, std::span<const std::byte> payload) {
  tag_.bytes = static_cast<std::uint32_t>(payload.size());
  tag_.sequence = ends_[to].sequence + stage_;
  tag_.part = part;
  ends_[to].port->link().send(tag_, payload.data());
  bytes_sent_ += sizeof(tag_) + payload.size();
}

// Views and attempts draw their epochs from one counter. No round that needs this peer can have
// begun while it is in a plain collective, so there a round's frame is always an old one.
bool Wire::is_stale(const net::Header& header, const End& end) const {
  if (tag_.kind == net::Kind::collective && header.kind != tag_.kind) return true;
  return std::pair{header.epoch, header.sequence} < std::pair{tag_.epoch, end.sequence + stage_};
}

std::optional<Wire::Received> Wire::peek(std::size_t from) {
  End& end = ends_[from];
  if (!connect(end)) return std::nullopt;
  const bool closed = end.port->link().closed();  // Read first: its last frames come before it.
  const std::byte* payload = nullptr;
  const net::Header* header = nullptr;
  while ((header = end.port->peek(&payload)) != nullptr && is_stale(*header, end))
    end.port->release();

  if (header != nullptr && header->epoch == tag_.epoch &&
      header->sequence == end.sequence + stage_) {
    return Received{header->part, {payload, header->bytes}};
  }
  // Where not all peers wait for each other, one may start a collective in the next view.
  if (header != nullptr && header->epoch > tag_.epoch &&
      (team() != 0 || session_.strays.left_out)) {
    throw Session::Replaced{};
  }
  end.turned_away = header != nullptr && header->epoch == tag_.epoch &&
                    header->sequence >= end.sequence + kStages - 1;
  end.awaited = true;
  end.dead |= closed;
  return std::nullopt;
}

bool Wire::is_left_behind(std::size_t from) const {
  const End& end = ends_[from];
  return (end.port == nullptr || end.dead) && session_.has_left_after(end.id);
}

void Wire::require(bool as_expected, std::size_t from) const {
  if (!as_expected) throw Error(name(from) + " sent a frame that does not fit the operation");
}

// Only the coordinator declares a peer lost, so that all peers name the same one.
void Wire::check() const {
  session_.check_halts(*team_);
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
        return names.empty() ? "the engine" : fmt::format("{}", fmt::join(names, ", "));
      },
      true);
}

}  // namespace libatoll
