#include "training/updates.h"

#include "group/direct_reduce.h"

namespace libatoll::training {
namespace {

using kernels::Verdict;

static_assert(kernels::kMaxChunkBytes <= net::kChunkBytes);

// The peers' updates, encoded as they are sent.
class Updates final : public Reduction {
 public:
  Updates(kernels::Replica& replica, Compression codec, std::span<const float> weights)
      : replica_(replica), codec_(codec), weights_(weights), own_(kernels::kMaxChunkBytes) {}

  std::size_t chunks() const override { return replica_.chunks(); }
  std::size_t bytes(std::size_t chunk) const override { return replica_.chunk_bytes(chunk); }
  Compression codec() const override { return codec_; }

  /// Throws the Verdict on a bad update.
  const std::byte* contribution(std::size_t chunk, std::byte* room) override {
    std::byte* const to = room != nullptr ? room : own_.data();
    if (const Verdict verdict = replica_.encode(chunk, to); verdict != Verdict::ok)
      throw Verdict{verdict};
    return to;
  }
  void combine(std::size_t chunk, std::span<const std::byte* const> updates) override {
    replica_.combine(chunk, updates, weights_);
  }
  const std::byte* result(std::size_t chunk, std::byte* /*room*/) const override {
    return replica_.result(chunk);
  }
  void receive(std::size_t chunk, std::span<const std::byte> result) override {
    replica_.receive(chunk, result.data());
  }

 private:
  kernels::Replica& replica_;
  Compression codec_;
  std::span<const float> weights_;
  std::vector<std::byte> own_;
};

// Gives false if NCCL turns out to be of no use.
bool exchange_on_device(Wire& wire, DeviceLinks& links, kernels::Replica& replica,
                        const std::vector<bool>& contributes, std::span<const float> shares) {
  kernels::DeviceAttempt& attempt = *replica.on_device();
  const TensorView all = attempt.wire();
  const auto queue = [&] {
    links.reduce_in_two_hops(wire, all, static_cast<std::byte*>(all.data), replica.chunk_bytes(0),
                             contributes, [&](std::size_t offset, std::size_t bytes, auto updates) {
                               attempt.combine_on_device(offset, bytes, updates, shares);
                             });
  };
  if (!links.run(wire, all.place, queue)) return false;
  attempt.take_result();
  return true;
}

}  // namespace

Verdict exchange_updates(Wire& wire, DeviceLinks& links, kernels::Replica& replica,
                         Compression codec, const coordinator::Begin& begin,
                         const kernels::OuterStep& step, std::span<const double> weights) {
  std::vector<bool> contributes;
  std::vector<float> shares;
  for (std::size_t rank = 0; rank < weights.size(); ++rank) {
    contributes.push_back(begin.weights[rank] > 0);
    if (contributes.back()) shares.push_back(static_cast<float>(weights[rank]));
  }
  const bool contribute = contributes[wire.rank()];

  // A peer alone needs no engine to keep its round on the GPU.
  if (replica.on_device() != nullptr && (begin.on_device || wire.size() == 1) &&
      shares.size() <= kernels::kMaxDeviceUpdates) {
    const Verdict verdict = replica.on_device()->begin_on_device(step, contribute);
    if (verdict != Verdict::ok || exchange_on_device(wire, links, replica, contributes, shares))
      return verdict;
  }

  try {
    replica.begin(step, contribute);
    if (begin.islands && wire.session().crossing(wire, begin.epoch, contributes, shares))
      return Verdict::ok;
    Updates updates(replica, codec, shares);
    reduce_directly(wire, updates, contributes);
  } catch (const Verdict& verdict) {
    return verdict;
  }
  return Verdict::ok;
}

}  // namespace libatoll::training
