#include "group/window_state.h"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

#include "group/session.h"

namespace libatoll::windows {
namespace {

using coordinator::PeerId;
using Standing = Neighbor::Standing;

constexpr int kFramesFromEach = 4;

// The mean over a period, since a window has no step.
topology::Neighborhood mean_edges(const topology::Topology& topology, int rank, int peers) {
  const std::int64_t period = topology.period(peers);
  if (period == 0) {
    throw std::invalid_argument(fmt::format(
        "a window needs all its neighbors at once, and {} has no known period; give it one",
        topology.description()));
  }
  const auto steps = static_cast<double>(period);
  topology::Neighborhood mean{.self = 0};
  std::map<int, double> in;
  std::map<int, double> out;
  for (std::int64_t step = 0; step < period; ++step) {
    const topology::Neighborhood one = topology.at(rank, peers, step);
    mean.self += one.self / steps;
    for (const topology::Edge& edge : one.in) in[edge.rank] += edge.weight / steps;
    for (const topology::Edge& edge : one.out) out[edge.rank] += edge.weight / steps;
  }
  for (const auto& [other, weight] : in) mean.in.push_back({other, weight});
  for (const auto& [other, weight] : out) mean.out.push_back({other, weight});
  return mean;
}

}  // namespace

State::State(Session& session, std::shared_ptr<Team> team, const WindowArrays& x,
             topology::Topology topology, bool zero)
    : values(x),
      zero(zero),
      number(std::stoull(session.env().random_hex(8), nullptr, 16)),
      own(values.copy(x)),
      session_(session),
      team_(std::move(team)),
      topology_(std::move(topology)) {}

std::vector<Load> State::take_buffers() {
  std::vector<Load> loads;
  for (Neighbor* one : active) {
    if (one->buffer.block) loads.push_back(std::exchange(one->buffer, {}));
  }
  if (returned.block) loads.push_back(std::exchange(returned, {}));
  return loads;
}

void State::close() {
  std::optional<topology::Topology> last;  // Its end may run the caller's code.
  const std::lock_guard lock(mutex);
  if (std::exchange(closed, true)) return;
  last = std::exchange(topology_, {});
  values.stop_reusing();
  own.reset();
  returned = {};
  for (Neighbor& one : members) one.close();
  list_active();
}

bool State::is_over() const {
  return closed && std::ranges::none_of(active, &Neighbor::is_parting);
}

void State::list_active() {
  active.clear();
  for (Neighbor& one : members) {
    const bool needed =
        closed || one.heard || one.has_frames() || one.standing() == Standing::awaited;
    if (needed && &one != &members[self_]) active.push_back(&one);
  }
}

void State::seat(std::span<const Opener> openers) {
  std::map<PeerId, std::string_view> names;
  for (const coordinator::Member& member : session_.view().members) names[member.id] = member.name;
  for (const Opener& opener : openers) {
    if (opener.id == session_.self().id) self_ = members.size();
    Neighbor& one = members.emplace_back(values, returned);
    one.rank = static_cast<int>(members.size() - 1);
    one.name = names[opener.id];
    one.id = opener.id;
    one.number = opener.number;
  }
  follow_view();
}

// A peer that was removed comes back with a new id, and only its name says who it is.
void State::follow_members() {
  const coordinator::View& view = session_.view();
  std::map<PeerId, int> ranks;
  for (const PeerId id : team_->members()) ranks.try_emplace(id, static_cast<int>(ranks.size()));
  std::map<std::string_view, PeerId> ids;
  const bool inside = view.epoch != 0 && ranks.contains(session_.self().id);
  for (const coordinator::Member& member : view.members) {
    if (inside && ranks.contains(member.id)) ids[member.name] = member.id;
  }

  const bool renewed = members[self_].id != session_.self().id;
  by_id_.clear();
  for (Neighbor& one : members) {
    const auto found = ids.find(one.name);
    const bool here = found != ids.end();
    if (!here || renewed || one.rank < 0 || one.id != found->second) {
      one.lose(Standing::absent);
      one.halted = false;
      one.in_weight = 0;
      one.version = 0;
      if (Load last = std::exchange(one.buffer, {}); !last.replaces)
        values.add(returned, std::move(last));
      if (here) one.greet(session_.env().now() + net::from_seconds(session_.self().silence));
    }
    one.rank = here ? ranks[found->second] : -1;
    if (here) by_id_[one.id = found->second] = &one;
  }
  by_id_.erase(session_.self().id);
  rank = members[self_].rank;
  list_active();
}

void State::wire(const topology::Neighborhood& edges, std::span<const int> present) {
  std::vector<double> in(members.size());
  for (const topology::Edge& edge : edges.in) in[present[edge.rank]] = edge.weight;
  for (std::size_t i = 0; i < members.size(); ++i) {
    Neighbor& one = members[i];
    if (in[i] != 0 && one.in_weight == 0 && !one.buffer.block) {
      one.buffer = {.block = zero ? nullptr : own, .replaces = !zero};
      one.written = session_.env().now();
    }
    // What was accumulated waits for collect(), whoever sent it.
    if (in[i] == 0 && one.buffer.replaces) one.buffer = {};
    one.in_weight = in[i];
    one.is_out = false;
  }
  for (const topology::Edge& edge : edges.out) members[present[edge.rank]].is_out = true;
  for (Neighbor& one : members) one.heard |= one.is_out || one.in_weight != 0;
  self_weight = edges.self;
  list_active();
}

// The topology may run the caller's code, so it is asked with no lock held.
void State::follow_view() {
  std::unique_lock lock(mutex);
  follow_members();
  std::vector<int> present;
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (members[i].rank >= 0) present.push_back(static_cast<int>(i));
  }
  const std::optional<topology::Topology> whole = topology_;
  lock.unlock();

  topology::Neighborhood edges;
  std::exception_ptr error;
  try {
    if (present.empty()) throw Error("this peer is out of the view; call heal() on every peer");
    const auto place = std::ranges::find(present, static_cast<int>(self_)) - present.begin();
    if (whole) {
      edges = mean_edges(present.size() < members.size() ? whole->among(present) : *whole,
                         static_cast<int>(place), static_cast<int>(present.size()));
    }
  } catch (const Error& failure) {
    error = std::make_exception_ptr(failure);
  } catch (const std::exception& failure) {
    error = std::make_exception_ptr(std::invalid_argument(failure.what()));
  }
  const std::lock_guard again(mutex);
  unusable = error;
  if (!closed) wire(edges, present);
}

void State::take(PeerId from, const net::Header& header, std::span<const std::byte> payload) {
  const std::lock_guard lock(mutex);
  const auto found = by_id_.find(from);
  if (found == by_id_.end()) return;
  Neighbor& one = *found->second;
  one.take(header, payload, own, clock, session_.env().now());
  if (std::ranges::count(active, &one) == 0) active.push_back(&one);
}

void State::note_losses() {
  for (const coordinator::Halt& halt : session_.halts()) {
    const auto found =
        halt.cause <= coordinator::Cause::left ? by_id_.find(halt.peer) : by_id_.end();
    if (found == by_id_.end() || std::exchange(found->second->halted, true)) continue;
    if (Neighbor& one = *found->second; one.reachable())
      one.lose(halt.cause == coordinator::Cause::left ? Standing::departed : Standing::absent);
  }
  const net::Duration now = session_.env().now();
  for (Neighbor* one : active) {
    if (one->standing() == Standing::awaited && one->until <= now) one->lose(Standing::absent);
  }
}

bool State::pump(bool dig) {
  if (team_->closed) close();
  std::unique_lock lock(mutex);
  ports_.clear();
  for (const Neighbor* one : active) {
    if (Port* const port = one->rank >= 0 ? session_.port(one->id) : nullptr)
      ports_.push_back(port);
  }
  lock.unlock();  // The mailbox gives the frames to take().
  bool any = false;
  for (Port* const port : ports_) {
    for (int i = 0; i < kFramesFromEach && port->deliver(session_.view().epoch, dig); ++i)
      any = true;
  }

  lock.lock();
  note_losses();
  for (Neighbor* one : active) {
    Port* const port = one->has_frames() ? session_.port(one->id) : nullptr;
    any |= port != nullptr && one->send(port->link());
  }
  return any;
}

}  // namespace libatoll::windows
