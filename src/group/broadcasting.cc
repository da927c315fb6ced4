// broadcast on host memory.

#include "group/arrays.h"
#include "group/choice.h"
#include "group/operations.h"
#include "group/relay.h"

namespace libatoll {
namespace {

class Broadcasting final : public Operation {
 public:
  Broadcasting(Wire& wire, const Call& call)
      : wire_(wire),
        arrays_(wire.session(), call),
        root_(call.peer),
        input_(arrays_.input(arrays_.in())),
        algorithm_(call.options.algorithm) {
    const bool automatic = algorithm_ == Algorithm::automatic;
    if (automatic) algorithm_ = choice::for_broadcast(wire.terrain(), input_.bytes());
    const std::size_t copies = algorithm_ == Algorithm::one_hop ? 1 : wire.size() - 1;
    small_ = wire.size() == 1 || ((automatic || algorithm_ == Algorithm::one_hop) &&
                                  choice::goes_with_opening(input_.bytes(), copies));
    if (small_) return;
    if (const auto native = arrays_.native(wire); arrays_.takes(wire, native)) {
      native_ = native;
      algorithm_ = Algorithm::native;
    }
    if (algorithm_ == Algorithm::native) return;

    const bool dealt = algorithm_ == Algorithm::direct || algorithm_ == Algorithm::two_level;
    chunks_.emplace(wire, std::span{&input_, 1},
                    ArrayReduction::Options{.parts = dealt ? wire.size() - 1 : 1});
    relay_.emplace(
        wire, *chunks_,
        broadcast_trees(algorithm_, wire.terrain(), root_, wire.rank(), chunks_->chunks()), false);
  }

  bool is_small() const override { return small_; }
  Parcel* payload(std::size_t /*to*/) override { return wire_.rank() == root_ ? &input_ : nullptr; }
  bool send_ahead() override { return relay_ && relay_->send(); }

  std::string finish(Opening& opening) override {
    if (!small_ && !relay_ && !native_) return arrays_.refusal(wire_);
    if (!small_) opening.release();
    arrays_.allocate_like_input();
    if (native_) {
      arrays_.run(wire_, *native_);
      return {};
    }
    Parcel output = arrays_.output(arrays_.out());
    if (relay_) {
      chunks_->set_output(output, arrays_.cold());
      relay_->run(wire_);
    }
    if (wire_.rank() == root_) {
      output.copy_from(input_, arrays_.cold());
    } else if (small_) {
      output.write(opening.payload(root_, output.bytes()));
    }
    return {};
  }

 private:
  Wire& wire_;
  HostArrays arrays_;
  const std::size_t root_;
  Parcel input_;
  Algorithm algorithm_;
  bool small_ = false;
  std::optional<engines::NativeCall> native_;
  std::optional<ArrayReduction> chunks_;
  std::optional<Relay> relay_;
};

}  // namespace

std::unique_ptr<Operation> make_broadcasting(Wire& wire, const Call& call) {
  return std::make_unique<Broadcasting>(wire, call);
}

}  // namespace libatoll
