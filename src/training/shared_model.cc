#include "training/shared_model.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/hash.h"
#include "base/log.h"
#include "group/transfer.h"
#include "training/updates.h"

namespace libatoll::training {
namespace {

using coordinator::Outcome;
using kernels::Verdict;

constexpr const char* kNotFinite = "its update holds NaN or infinity";
constexpr const char* kTooLarge = "its update is so large that the outer step would overflow";

}  // namespace

std::span<const std::byte> read_piece(kernels::Replica& replica, std::size_t offset,
                                      std::span<std::byte> room) {
  replica.read_state(offset, room);
  const bool zeros =
      room[0] == std::byte{} && std::memcmp(room.data(), room.data() + 1, room.size() - 1) == 0;
  return room.first(zeros ? 0 : room.size());
}

SharedModel::SharedModel(Model model, const DiLoCoOptions& options, Session& session)
    : links_(session.devices()), tensors_(std::move(model)) {
  bind();
  auto residence = kernels::Residence::automatic;
  if (options.offload) {
    if (trained_.empty() || trained_.front().place.on_host()) {
      throw std::invalid_argument("offload has no effect on a model that is not on a GPU");
    }
    residence = *options.offload ? kernels::Residence::host : kernels::Residence::device;
  }
  replica_ = kernels::make_replica(trained_, options.compression, session.pool(), residence);
  capture();
}

void SharedModel::bind() {
  trained_ = tensors_.with(Role::trained);
  frozen_.bind(tensors_.with(Role::frozen));
  buffers_.bind(tensors_.with(Role::buffer));
}

void SharedModel::locate() {
  tensors_.locate();
  bind();
  replica_->bind(trained_);
}

void SharedModel::capture() {
  usable_ = replica_->capture();
  buffers_.capture();
  frozen_.capture();
  fetched_ = false;
}

std::uint64_t SharedModel::fingerprint() {
  const std::array parts{replica_->fingerprint(), buffers_.fingerprint(), frozen_.fingerprint()};
  return hash(std::as_bytes(std::span{parts}));
}

bool SharedModel::verify() {
  fetched_ |= !replica_->verify();
  return !fetched_;
}

// A fetcher may have the large part already, and lack only buffers or frozen tensors.
void SharedModel::donate(Wire& wire, std::span<const std::size_t> fetchers) {
  std::uint64_t own = replica_->fingerprint();
  hand_out(wire, wire.rank(), fetchers, std::as_writable_bytes(std::span{&own, 1}));
  std::vector<Outgoing> outgoing;
  for (const std::size_t rank : fetchers) {
    std::uint64_t theirs = 0;
    hand_out(wire, rank, std::array{wire.rank()}, std::as_writable_bytes(std::span{&theirs, 1}));
    if (theirs == own) continue;
    log::info("the round waits while {} fetches the state", wire.name(rank));
    outgoing.push_back(
        {rank, replica_->state_bytes(), std::bind_front(&read_piece, std::ref(*replica_))});
  }
  transfer(wire, outgoing, {});
  hand_out(wire, wire.rank(), fetchers, buffers_.state());
  frozen_.donate(wire, fetchers);
}

void SharedModel::fetch(Wire& wire, std::size_t donor) {
  fetched_ = true;
  applied_ = {};
  const std::array self{wire.rank()};
  std::uint64_t own = replica_->fingerprint();
  std::uint64_t wanted = 0;
  hand_out(wire, wire.rank(), std::array{donor}, std::as_writable_bytes(std::span{&own, 1}));
  hand_out(wire, donor, self, std::as_writable_bytes(std::span{&wanted, 1}));
  if (own != wanted) {
    const Incoming state{donor, replica_->state_bytes(),
                         std::bind_front(&kernels::Replica::write_state, replica_.get())};
    transfer(wire, {}, {&state, 1});
  }
  hand_out(wire, donor, self, buffers_.state());
  frozen_.fetch(wire, donor);
}

// Gives false if this peer was to give a state that is damaged.
bool SharedModel::transfer_state(Wire& wire, const coordinator::Begin& begin) {
  const std::size_t donor = wire.rank_of(begin.donor);
  std::vector<std::size_t> fetchers;
  fetchers.reserve(begin.fetchers.size());
  for (const coordinator::PeerId id : begin.fetchers) fetchers.push_back(wire.rank_of(id));

  if (wire.rank() == donor) {
    // A founder whose own donor was lost starts again from its own model.
    if (begin.founding && fetched_) capture();
    if (fetchers.empty()) return true;
    if (!begin.founding && !verify()) return false;
    donate(wire, fetchers);
  } else if (std::ranges::count(fetchers, wire.rank()) > 0) {
    fetch(wire, donor);
  }
  return true;
}

Ballot SharedModel::attempt(Wire& wire, const coordinator::Begin& begin,
                            const kernels::OuterStep& step) {
  result_ = Applied::Kind::nothing;
  const bool contribute = begin.weights.at(wire.rank()) > 0;
  if (contribute && !buffers_.changes_are_finite()) return {Outcome::rejected, kNotFinite};
  if (!transfer_state(wire, begin)) return {Outcome::damaged};
  if (std::ranges::max(begin.weights) <= 0) return {};

  applied_ = {};
  const std::vector<double> weights = shares_of(begin.weights);
  const Verdict verdict = exchange_updates(wire, links_, *replica_, begin, step, weights);
  if (verdict != Verdict::ok)
    return {Outcome::rejected, verdict == Verdict::overflow ? kTooLarge : kNotFinite};
  buffers_.exchange(wire, begin.changed_buffers, wire.rank_of(begin.furthest), weights);
  if (!replica_->result_is_safe()) {
    return {Outcome::unsafe, "the outer step on the mean of the updates would overflow"};
  }
  result_ = step.plain ? Applied::Kind::plain : Applied::Kind::momentum;
  return {};
}

void SharedModel::commit(bool counted) {
  fetched_ = false;
  const Applied::Kind result = std::exchange(result_, Applied::Kind::nothing);
  if (counted) applied_ = {result};
  if (counted && result != Applied::Kind::nothing) {
    replica_->apply();
    buffers_.apply();
  } else {
    replica_->restore();
    buffers_.restore();
  }
  tensors_.written();
}

void SharedModel::swap_in(bool keep_result) {
  if (applied_.kind > Applied::Kind::nothing && applied_.copy.empty()) {
    for (std::size_t i = 0; keep_result && i < replica_->chunks(); ++i) {
      const std::byte* const bytes = replica_->result(i);
      applied_.copy.emplace_back(bytes, bytes + replica_->chunk_bytes(i));
    }
    if (!keep_result) applied_ = {};
  }
  locate();
  replica_->swap_in();
  buffers_.swap_in();
  tensors_.written();
}

void SharedModel::swap_out() {
  locate();
  replica_->swap_out();
  buffers_.swap_out();
  tensors_.written();
}

}  // namespace libatoll::training
