// allreduce, reduce and reduce_scatter on host memory.

#include <algorithm>
#include <limits>
#include <numeric>

#include "group/arrays.h"
#include "group/choice.h"
#include "group/operations.h"
#include "group/relay.h"

namespace libatoll {
namespace {

using Kind = Call::Kind;

class Reducing final : public Operation {
 public:
  Reducing(Wire& wire, const Call& call, const Terms& terms)
      : wire_(wire),
        call_(call),
        terms_(terms),
        arrays_(wire.session(), call),
        contributes_(terms.contributes(wire.size())) {
    if (call.kind == Kind::reduce_scatter) {
      shares_ = Shares::of_input(call, wire.size());
      for (std::size_t rank = 0; rank < wire.size(); ++rank)
        add_input(shares_.of(rank, arrays_.in()));
    } else {
      add_input(arrays_.in());
    }
    choose();
  }

  bool is_small() const override { return small_; }
  Parcel* payload(std::size_t to) override {
    return contributes_[wire_.rank()] && gets_result(to) ? &input_for(to) : nullptr;
  }

  bool may_overflow() override {
    const bool as_sum = in_steps() || (native_ && native_->op == Op::sum);
    if (!as_sum || call_.op != Op::mean || terms_.peak != nullptr) return false;
    return peak() * static_cast<double>(2 * wire_.size()) > std::numeric_limits<float>::max();
  }

  bool send_ahead() override {
    if (small_ || algorithm_ == Algorithm::native) return false;
    if (!exchange_) plan();
    return exchange_->send();
  }

  std::string finish(Opening& opening) override {
    if (algorithm_ == Algorithm::native && !native_ && !small_) return arrays_.refusal(wire_);
    if (opening.may_overflow()) {
      opening.release();
      wire_.advance();
      algorithm_ = Algorithm::direct;
      exchange_.reset();
      native_.reset();
    }
    if (!small_) opening.release();
    if (call_.kind == Kind::reduce_scatter) {
      arrays_.allocate(shares_.like(call_.in, wire_.rank()));
    } else if (gets_result(wire_.rank())) {
      arrays_.allocate_like_input();
    }
    if (native_) return run_native();

    if (!exchange_) plan();
    output_ = arrays_.output(arrays_.out());
    if (gets_result(wire_.rank())) reduction_->set_output(output_, terms_.cold || arrays_.cold());
    small_ ? combine_payloads(opening) : exchange_->run(wire_);
    return {};
  }

 private:
  bool gets_result(std::size_t rank) const {
    return call_.kind != Kind::reduce || rank == static_cast<std::size_t>(call_.peer);
  }
  std::size_t input_of(std::size_t rank) const { return inputs_.size() > 1 ? rank : 0; }
  Parcel& input_for(std::size_t rank) { return inputs_[input_of(rank)]; }
  bool in_steps() const {
    return !small_ && (algorithm_ == Algorithm::ring || algorithm_ == Algorithm::halving ||
                       algorithm_ == Algorithm::two_level);
  }

  bool watches_results() const {
    return terms_.peak_of_results && call_.options.compression == Compression::none;
  }

  double peak() {
    double most = 0;
    for (Parcel& input : inputs_) most = std::max(most, input.peak());
    return most;
  }

  void add_input(std::span<const TensorView> parts) {
    inputs_.push_back(arrays_.input(parts));
    if (!watches_results()) inputs_.back().watch(terms_.peak);
    bytes_ += inputs_.back().bytes();
  }

  void choose() {
    const std::size_t size = wire_.size();
    algorithm_ = call_.options.algorithm;
    const bool automatic = algorithm_ == Algorithm::automatic;
    small_ = size == 1 ||
             ((automatic || algorithm_ == Algorithm::one_hop) && terms_.even() &&
              choice::goes_with_opening(bytes_, call_.kind == Kind::allreduce ? size - 1 : 1));
    if (small_) return;

    const bool plain = terms_.even() && std::ranges::count(contributes_, false) == 0;
    if (const auto native = arrays_.native(wire_); plain && arrays_.takes(wire_, native)) {
      native_ = native;
      algorithm_ = Algorithm::native;
    } else if (automatic && call_.kind == Kind::allreduce) {
      const bool encoded = call_.options.compression != Compression::none;
      algorithm_ = choice::for_allreduce(wire_.terrain(), bytes_, encoded);
    } else if (automatic && call_.kind == Kind::reduce) {
      algorithm_ = choice::for_reduce(wire_.terrain(), bytes_);
    }
    if (in_steps() && !plain) algorithm_ = Algorithm::direct;
  }

  // The mean of values that are each divided by this is the weighted mean.
  double divisor() const {
    if (terms_.even() || !contributes_[wire_.rank()]) return 1;
    const auto count = static_cast<double>(std::ranges::count(contributes_, true));
    const double own = terms_.weights[wire_.rank()];
    return std::transform_reduce(terms_.weights.begin(), terms_.weights.end(), 0.0, std::plus{},
                                 [&](double weight) { return weight / own / count; });
  }

  void plan() {
    const std::size_t size = wire_.size();
    const bool scattered = call_.kind == Kind::reduce_scatter;
    const bool dealt = !small_ && !scattered && algorithm_ != Algorithm::one_hop;
    reduction_.emplace(wire_, inputs_,
                       ArrayReduction::Options{call_.op, dealt ? size : 1, in_steps(), divisor(),
                                               watches_results() ? terms_.peak : nullptr});
    const std::size_t chunks = reduction_->chunks();
    if (small_) return;
    if (in_steps()) {
      exchange_ = std::make_unique<Relay>(
          wire_, *reduction_, reduction_trees(algorithm_, wire_.terrain(), wire_.rank(), chunks),
          true);
      return;
    }
    std::vector<DirectReduce::Role> roles(size);
    for (std::size_t rank = 0; rank < size; ++rank) {
      if (scattered) {
        roles[rank] = {reduction_->first_of(rank), reduction_->first_of(rank + 1)};
      } else if (dealt) {
        roles[rank] = {
            .first = rank, .end = chunks, .step = size, .wants_results = gets_result(rank)};
      } else if (gets_result(rank)) {
        roles[rank].end = chunks;
      }
      roles[rank].contributes = contributes_[rank];
    }
    exchange_ = std::make_unique<DirectReduce>(wire_, *reduction_, roles);
  }

  void combine_payloads(const Opening& opening) {
    const std::size_t self = wire_.rank();
    if (!gets_result(self)) return;
    std::vector<const std::byte*> contributions;
    contributions.reserve(wire_.size());
    for (std::size_t chunk = reduction_->first_of(input_of(self)),
                     end = reduction_->first_of(input_of(self) + 1);
         chunk < end; ++chunk) {
      contributions.clear();
      for (std::size_t rank = 0; rank < wire_.size(); ++rank) {
        if (!contributes_[rank]) continue;
        contributions.push_back(rank == self ? reduction_->contribution(chunk, nullptr)
                                             : opening.payload(rank, output_.bytes()) +
                                                   reduction_->piece(chunk).offset);
      }
      reduction_->combine(chunk, contributions);
      reduction_->forget(chunk);
    }
  }

  std::string run_native() {
    if (terms_.peak != nullptr) *terms_.peak = std::max(*terms_.peak, peak());
    std::vector<std::size_t> offsets;
    if (call_.kind == Kind::reduce_scatter) offsets = shares_.byte_offsets(call_.in[0]);
    native_->in_offsets = offsets;
    arrays_.run(wire_, *native_);
    return {};
  }

  Wire& wire_;
  const Call& call_;
  const Terms& terms_;
  HostArrays arrays_;
  const std::vector<bool> contributes_;
  Shares shares_;
  std::vector<Parcel> inputs_;  // One, or each rank's share.
  std::size_t bytes_ = 0;
  Parcel output_;

  Algorithm algorithm_ = Algorithm::automatic;
  bool small_ = false;
  std::optional<engines::NativeCall> native_;
  std::optional<ArrayReduction> reduction_;
  std::unique_ptr<Exchange> exchange_;
};

}  // namespace

std::vector<bool> Terms::contributes(std::size_t peers) const {
  std::vector<bool> all(peers, true);
  for (std::size_t rank = 0; rank < weights.size(); ++rank) all[rank] = weights[rank] > 0;
  return all;
}

bool Terms::even() const {
  const double most = weights.empty() ? 0 : std::ranges::max(weights);
  return std::ranges::all_of(weights, [&](double weight) { return weight == 0 || weight == most; });
}

std::unique_ptr<Operation> make_reducing(Wire& wire, const Call& call, const Terms& terms) {
  return std::make_unique<Reducing>(wire, call, terms);
}

}  // namespace libatoll
