#include "training/shared_model.h"

#include <fmt/core.h>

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
constexpr std::array<std::string_view, 3> kRoles{"trained", "frozen", "buffer"};

// Divides by the largest first, so that the sum cannot overflow.
std::vector<double> normalized(std::vector<double> weights) {
  const double largest = std::ranges::max(weights);
  double sum = 0;
  for (double& weight : weights) sum += weight /= largest;
  for (double& weight : weights) weight /= sum;
  return weights;
}

}  // namespace

SharedModel::SharedModel(Model model, const DiLoCoOptions& options, Session& session)
    : links_(session.devices()), model_(std::move(model)) {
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
  std::array<std::vector<TensorView>, kRoles.size()> by_role;
  auto& [trained, frozen, buffers] = by_role;
  for (const Tensor& tensor : model_.tensors) {
    by_role.at(static_cast<std::size_t>(tensor.role)).push_back(tensor.view);
    if (tensor.role != Role::trained) continue;
    if (!is_floating(tensor.view.dtype)) {
      throw std::invalid_argument(fmt::format("{} is {}, and only floating types can be trained",
                                              tensor.name, to_string(tensor.view.dtype)));
    }
    if (tensor.view.place.gpu != trained.front().place.gpu) {
      throw std::invalid_argument(tensor.name +
                                  " is on another device than the parameters before it");
    }
  }
  trained_ = std::move(trained);
  frozen_.bind(std::move(frozen));
  buffers_.bind(std::move(buffers));
}

void SharedModel::locate() {
  if (!model_.locate) return;
  std::vector<TensorView> views = model_.locate();
  if (views.size() != model_.tensors.size()) {
    throw std::invalid_argument(
        fmt::format("the model had {} tensors when it joined the run, and has {} now",
                    model_.tensors.size(), views.size()));
  }
  for (std::size_t i = 0; i < views.size(); ++i) {
    Tensor& tensor = model_.tensors[i];
    const TensorView& was = tensor.view;
    if (views[i].dtype != was.dtype || views[i].shape != was.shape) {
      throw std::invalid_argument(
          fmt::format("{} was {} of shape {} when it joined the run, and is {} of shape {} now",
                      tensor.name, to_string(was.dtype), to_string(was.shape),
                      to_string(views[i].dtype), to_string(views[i].shape)));
    }
    if (views[i].place.gpu != was.place.gpu) {
      throw std::invalid_argument(
          tensor.name + " has moved to another device; move the model before it joins the run");
    }
    tensor.view = std::move(views[i]);
  }
  bind();
  replica_->bind(trained_);
}

void SharedModel::capture() {
  usable_ = replica_->capture();
  buffers_.capture();
  frozen_.capture();
  fetched_ = false;
}

void SharedModel::describe(coordinator::Spec& spec) const {
  for (const auto& [name, view, role] : model_.tensors) {
    spec.emplace_back(name,
                      fmt::format("{} {} of shape {}", kRoles.at(static_cast<std::size_t>(role)),
                                  to_string(view.dtype), to_string(view.shape)));
  }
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

SharedModel::Ballot SharedModel::attempt(Wire& wire, const coordinator::Begin& begin,
                                         const kernels::OuterStep& step) {
  has_result_ = false;
  const bool contribute = begin.weights.at(wire.rank()) > 0;
  if (contribute && !buffers_.changes_are_finite()) return {Outcome::rejected, kNotFinite};
  transfer_state(wire, begin);
  if (std::ranges::max(begin.weights) <= 0) return {};

  const std::vector<double> weights = normalized(begin.weights);
  const Verdict verdict = exchange_updates(wire, links_, *replica_, begin, step, weights);
  if (verdict != Verdict::ok)
    return {Outcome::rejected, verdict == Verdict::overflow ? kTooLarge : kNotFinite};
  buffers_.exchange(wire, begin, weights);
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
  written();
}

void SharedModel::swap_in() {
  locate();
  replica_->swap_in();
  buffers_.swap_in();
  written();
}

void SharedModel::swap_out() {
  locate();
  replica_->swap_out();
  buffers_.swap_out();
  written();
}

void SharedModel::written() const {
  if (model_.written) model_.written();
}

void SharedModel::repair() const {
  if (model_.repair) model_.repair();
}

}  // namespace libatoll::training
