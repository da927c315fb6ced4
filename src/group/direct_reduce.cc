#include "group/direct_reduce.h"

#include <algorithm>

#include "kernels/sparse.h"

// A link carries contributions and results in one order. That cannot deadlock: a result can always
// be taken, and a contribution waits only for contributions to the same chunk, never for room to
// send a result, since that is kept here until there is some.

namespace libatoll {

DirectReduce::DirectReduce(Wire& wire, Reduction& reduction, const std::vector<Role>& roles)
    : wire_(wire),
      reduction_(reduction),
      self_(wire.rank()),
      own_(roles[self_]),
      next_own_(own_.first),
      next_forgotten_(own_.first) {
  peers_.reserve(roles.size());
  for (const Role& role : roles) {
    const bool other = peers_.size() != self_;
    peers_.push_back({role, other && own_.contributes ? role.first : role.end,
                      other && role.wants_results ? own_.first : own_.end,
                      other && own_.wants_results ? role.first : role.end});
  }
}

// Starts after this rank, so that the peers do not all serve rank 0 first.
template <class Visit>
void DirectReduce::for_others(Visit visit) {
  for (std::size_t i = 1; i < peers_.size(); ++i) visit((self_ + i) % peers_.size());
}

bool DirectReduce::done() const {
  return next_own_ >= own_.end && std::ranges::all_of(peers_, [this](const Peer& peer) {
           return std::min(peer.contribution_out, peer.result_in) >= peer.end &&
                  peer.result_out >= own_.end;
         });
}

bool DirectReduce::receive() {
  bool moved = false;
  for_others([&](std::size_t rank) { moved |= receive(rank); });
  return combine() || moved;
}

bool DirectReduce::receive(std::size_t from) {
  Peer& peer = peers_[from];
  const bool owes_contribution = peer.contributes && next_own_ < own_.end;
  const auto is_whole = [this](std::span<const std::byte> bytes, std::size_t chunk) {
    return kernels::is_whole(reduction_.codec(), bytes, reduction_.bytes(chunk));
  };
  bool moved = false;
  peer.held = nullptr;
  while (owes_contribution || peer.result_in < peer.end) {
    const auto frame = wire_.peek(from);
    if (!frame) break;
    if (owes_contribution && frame->part == contribution_part(next_own_)) {
      wire_.require(is_whole(frame->bytes, next_own_), from);
      peer.held = frame->bytes.data();
      break;
    }
    wire_.require(peer.result_in < peer.end && frame->part == result_part(peer.result_in) &&
                      is_whole(frame->bytes, peer.result_in),
                  from);
    reduction_.receive(peer.result_in, frame->bytes);
    wire_.release(from);
    peer.result_in += peer.step;
    moved = true;
  }
  return moved;
}

bool DirectReduce::combine() {
  bool ready = next_own_ < own_.end;
  for_others([&](std::size_t rank) {
    const Peer& peer = peers_[rank];
    ready &= !peer.contributes || peer.held != nullptr;
    // The result may overwrite a contribution that a peer with the same chunks still needs.
    ready &= peer.first != own_.first || peer.contribution_out >= std::min(peer.end, next_own_ + 1);
  });
  if (!ready) return false;

  inputs_.clear();
  for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
    if (!peers_[rank].contributes) continue;
    inputs_.push_back(rank == self_ ? reduction_.contribution(next_own_, nullptr)
                                    : peers_[rank].held);
  }
  reduction_.combine(next_own_, inputs_);
  for_others([&](std::size_t rank) {
    if (peers_[rank].held != nullptr) wire_.release(rank);
  });
  next_own_ += own_.step;
  return true;
}

bool DirectReduce::send() {
  bool moved = false;
  std::size_t needed = std::min(next_own_, own_.end);
  for_others([&](std::size_t rank) {
    moved |= send(rank);
    needed = std::min(needed, peers_[rank].result_out);
  });
  for (; next_forgotten_ < needed; next_forgotten_ += own_.step) reduction_.forget(next_forgotten_);
  return moved;
}

// Results go first, while they are still in the cache.
bool DirectReduce::send(std::size_t to) {
  Peer& peer = peers_[to];
  bool moved = false;
  for (; peer.result_out < std::min(next_own_, own_.end); peer.result_out += own_.step) {
    const std::size_t bytes = reduction_.bytes(peer.result_out);
    std::byte* room = wire_.reserve(to, bytes);
    if (room == nullptr) return moved;
    wire_.send(
        to, result_part(peer.result_out),
        kernels::filled(reduction_.codec(), {reduction_.result(peer.result_out, room), bytes}));
    moved = true;
  }
  if (peer.contribution_out >= peer.end) return moved;
  const std::size_t bytes = reduction_.bytes(peer.contribution_out);
  std::byte* room = wire_.reserve(to, bytes);
  if (room == nullptr) return moved;
  wire_.send(to, contribution_part(peer.contribution_out),
             kernels::filled(reduction_.codec(),
                             {reduction_.contribution(peer.contribution_out, room), bytes}));
  peer.contribution_out += peer.step;
  return true;
}

void reduce_directly(Wire& wire, Reduction& reduction, const std::vector<bool>& contributes) {
  std::vector<DirectReduce::Role> roles(wire.size());
  for (std::size_t rank = 0; rank < wire.size(); ++rank) {
    roles[rank] = {rank, reduction.chunks(), wire.size(), contributes[rank], true};
  }
  DirectReduce(wire, reduction, roles).run(wire);
}

}  // namespace libatoll
