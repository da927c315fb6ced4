// allgather and alltoall on host memory.

#include <algorithm>

#include "group/arrays.h"
#include "group/choice.h"
#include "group/operations.h"
#include "group/transfer.h"

namespace libatoll {
namespace {

class Gathering final : public Operation {
 public:
  Gathering(Wire& wire, const Call& call)
      : wire_(wire), call_(call), arrays_(wire.session(), call) {
    if (call.kind == Call::Kind::allgather) {
      inputs_.push_back(arrays_.input(arrays_.in()));
    } else {
      sent_ = Shares::of_input(call, wire.size());
      for (std::size_t rank = 0; rank < wire.size(); ++rank) {
        inputs_.push_back(arrays_.input(sent_.of(rank, arrays_.in())));
      }
    }
    small_ = call.options.algorithm == Algorithm::automatic &&
             std::ranges::all_of(inputs_, [](const Parcel& part) {
               return choice::goes_with_opening(part.bytes(), 1);
             });
  }

  bool is_small() const override { return small_; }
  Parcel* payload(std::size_t to) override { return &input_for(to); }

  bool send_ahead() override {
    if (small_ || call_.options.algorithm == Algorithm::native) return false;
    if (!transfer_) plan(true);
    return transfer_->send();
  }

  std::string finish(Opening& opening) override {
    std::size_t largest = 0;
    const Shares received = Shares::of_output(wire_, opening, &largest);
    bool all_here = true;
    for (std::size_t rank = 0; rank < wire_.size(); ++rank) all_here &= opening.has_payload(rank);
    auto native = all_here ? std::nullopt : arrays_.native(wire_);
    if (native) native->largest = largest;
    const bool natively = arrays_.takes(wire_, native);
    if (std::string refusal = natively ? "" : arrays_.refusal(wire_); !refusal.empty())
      return refusal;

    arrays_.allocate(received.like(call_.in), received.rows());
    natively ? run_native(opening, *native, received) : run(opening, received);
    return {};
  }

 private:
  Parcel& input_for(std::size_t rank) { return inputs_[inputs_.size() > 1 ? rank : 0]; }
  // Starts after this rank, so that the peers do not all serve rank 0 first.
  std::size_t other(std::size_t i) const { return (wire_.rank() + i) % wire_.size(); }

  void plan(bool sends) {
    transfer_.emplace(wire_);
    for (std::size_t i = 1; sends && i < wire_.size(); ++i) {
      transfer_->add(Outgoing::of(other(i), input_for(other(i))));
    }
  }

  void run(Opening& opening, const Shares& received) {
    if (!transfer_ || opening.took_two_stages()) plan(!opening.has_payload(wire_.rank()));
    const bool cold = arrays_.cold();
    std::vector<Parcel> outputs;
    outputs.reserve(wire_.size());
    for (std::size_t i = 0; i < wire_.size(); ++i) {
      const std::size_t rank = other(i);
      Parcel& output = outputs.emplace_back(arrays_.output(received.of(rank, arrays_.out())));
      if (i == 0) continue;
      opening.has_payload(rank) ? output.write(opening.payload(rank, output.bytes()))
                                : transfer_->add(Incoming::of(rank, output, cold));
    }
    opening.release();
    transfer_->run(wire_);
    outputs[0].copy_from(input_for(wire_.rank()), cold);
  }

  void run_native(Opening& opening, engines::NativeCall native, const Shares& received) {
    opening.release();
    const std::vector<std::size_t> out_offsets = received.byte_offsets(call_.in[0]);
    std::vector<std::size_t> in_offsets;
    if (call_.kind == Call::Kind::alltoall) in_offsets = sent_.byte_offsets(call_.in[0]);
    native.in_offsets = in_offsets;
    native.out_offsets = out_offsets;
    arrays_.run(wire_, native);
  }

  Wire& wire_;
  const Call& call_;
  HostArrays arrays_;
  Shares sent_;
  std::vector<Parcel> inputs_;  // One, or each rank's share.
  bool small_ = false;
  std::optional<Transfer> transfer_;
};

}  // namespace

std::unique_ptr<Operation> make_gathering(Wire& wire, const Call& call) {
  return std::make_unique<Gathering>(wire, call);
}

}  // namespace libatoll
