#include "training/handover.h"

#include <algorithm>

#include "group/message.h"
#include "group/transfer.h"
#include "training/frozen.h"

namespace libatoll::training {
namespace {

constexpr std::uint64_t kLongestDescription = 256 << 20;

Frozen snapshot(std::vector<TensorView> tensors) {
  Frozen all;
  all.bind(std::move(tensors));
  all.capture();
  return all;
}

// The donor gives it, and the fetchers get it.
void share(Wire& wire, std::size_t donor, std::span<const std::size_t> fetchers,
           description::Bytes& description) {
  std::uint64_t bytes = description.size();
  hand_out(wire, donor, fetchers, std::as_writable_bytes(std::span{&bytes, 1}));
  wire.require(bytes <= kLongestDescription, donor);
  description.resize(bytes);
  hand_out(wire, donor, fetchers, description);
}

void donate(Wire& wire, std::span<const std::size_t> fetchers, const Tracked& object) {
  ExtraState state = object.save ? object.save() : ExtraState{};
  auto description = description::encode({.in = state.arrays, .form = std::move(state.form)});
  share(wire, wire.rank(), fetchers, description);
  Contents contents(std::move(state.arrays), Compression::none);
  contents.download();
  Transfer transfer(wire);
  for (const std::size_t rank : fetchers) transfer.add(Outgoing::of(rank, contents.parcel()));
  transfer.run(wire);
}

void fetch(Wire& wire, std::size_t donor, const Tracked& object) {
  description::Bytes description;
  share(wire, donor, std::array{wire.rank()}, description);
  std::optional<Call> state = description::decode(description);
  wire.require(state.has_value(), donor);
  if (object.allocate) {
    object.allocate({.arrays = state->in, .form = state->form});
  } else if (!state->in.empty()) {
    throw Mismatch(wire.name(donor) + " has state beside its model, and this peer takes none");
  }
  Contents contents(std::move(state->in), Compression::none);
  Transfer transfer(wire);
  transfer.add(Incoming::of(donor, contents.parcel(), true));
  transfer.run(wire);
  contents.upload();
  if (object.load) object.load();
}

std::vector<std::size_t> fetchers_of(const Wire& wire, const coordinator::Begin& begin) {
  std::vector<std::size_t> ranks(begin.fetchers.size());
  std::ranges::transform(begin.fetchers, ranks.begin(), [&](auto id) { return wire.rank_of(id); });
  return ranks;
}

}  // namespace

std::uint64_t fingerprint_of(std::vector<TensorView> tensors) {
  return snapshot(std::move(tensors)).fingerprint();
}

void pass_on(Wire& wire, std::size_t source, std::span<const std::size_t> receivers,
             const Tracked& object) {
  wire.rank() == source ? donate(wire, receivers, object) : fetch(wire, source, object);
}

bool hand_over(Wire& wire, const coordinator::Begin& begin, const Tensors& tensors,
               const DataParallelOptions& options) {
  if (begin.fetchers.empty()) return false;
  const Tracked rest{options.save, options.allocate, options.load};
  const std::size_t donor = wire.rank_of(begin.donor);
  if (wire.rank() != donor) {
    snapshot(tensors.all()).fetch(wire, donor);
    tensors.written();
    fetch(wire, donor, rest);
    return true;
  }
  const std::vector<std::size_t> fetchers = fetchers_of(wire, begin);
  snapshot(tensors.all()).donate(wire, fetchers);
  donate(wire, fetchers, rest);
  return false;
}

void hand_over(Wire& wire, const coordinator::Begin& begin, std::span<std::byte> bytes) {
  if (!begin.fetchers.empty())
    hand_out(wire, wire.rank_of(begin.donor), fetchers_of(wire, begin), bytes);
}

}  // namespace libatoll::training
