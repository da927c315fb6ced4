#include "training/shared_model.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/hash.h"
#include "group/transfer.h"
#include "training/updates.h"

namespace libatoll::training {
namespace {

using coordinator::Outcome;
using kernels::Verdict;

constexpr const char* kNotFinite = "its update holds NaN or infinity";
constexpr const char* kTooLarge = "its update is so large that the outer step would overflow";

}  // namespace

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

void SharedModel::transfer_state(Wire& wire, const coordinator::Begin& begin) {
  const std::size_t donor = wire.rank_of(begin.donor);
  std::vector<std::size_t> fetchers;
  fetchers.reserve(begin.fetchers.size());
  for (const coordinator::PeerId id : begin.fetchers) fetchers.push_back(wire.rank_of(id));

  if (wire.rank() == donor) {
    // A founder whose own donor was lost starts again from its own model.
    if (begin.founding && fetched_) capture();
    // The momentum is all zeros for a run's first rounds.
    const auto fill = [this](std::size_t offset, std::span<std::byte> chunk) {
      replica_->read_state(offset, chunk);
      const bool zeros = chunk[0] == std::byte{} &&
                         std::memcmp(chunk.data(), chunk.data() + 1, chunk.size() - 1) == 0;
      return chunk.first(zeros ? 0 : chunk.size());
    };
    std::vector<Outgoing> outgoing;
    outgoing.reserve(fetchers.size());
    for (const std::size_t rank : fetchers)
      outgoing.push_back({rank, replica_->state_bytes(), fill});
    transfer(wire, outgoing, {});
    hand_out(wire, donor, fetchers, buffers_.state());
    frozen_.donate(wire, fetchers);
  } else if (std::ranges::count(fetchers, wire.rank()) > 0) {
    fetched_ = true;
    const Incoming state{donor, replica_->state_bytes(),
                         std::bind_front(&kernels::Replica::write_state, replica_.get())};
    transfer(wire, {}, {&state, 1});
    hand_out(wire, donor, fetchers, buffers_.state());
    frozen_.fetch(wire, donor);
  }
}

Ballot SharedModel::attempt(Wire& wire, const coordinator::Begin& begin,
                            const kernels::OuterStep& step) {
  has_result_ = false;
  const bool contribute = begin.weights.at(wire.rank()) > 0;
  if (contribute && !buffers_.changes_are_finite()) return {Outcome::rejected, kNotFinite};
  transfer_state(wire, begin);
  if (std::ranges::max(begin.weights) <= 0) return {};

  const std::vector<double> weights = shares_of(begin.weights);
  const Verdict verdict = exchange_updates(wire, links_, *replica_, begin, step, weights);
  if (verdict != Verdict::ok)
    return {Outcome::rejected, verdict == Verdict::overflow ? kTooLarge : kNotFinite};
  buffers_.exchange(wire, begin.changed_buffers, wire.rank_of(begin.furthest), weights);
  if (!replica_->result_is_safe()) {
    return {Outcome::unsafe, "the outer step on the mean of the updates would overflow"};
  }
  has_result_ = true;
  return {};
}

void SharedModel::commit() {
  if (std::exchange(has_result_, false)) {
    replica_->apply();
    buffers_.apply();
  } else {
    replica_->restore();
    buffers_.restore();
  }
  tensors_.written();
}

void SharedModel::swap_in() {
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
