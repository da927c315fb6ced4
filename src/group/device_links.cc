#include "group/device_links.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <typeinfo>

#include "atoll/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "group/transfer.h"

namespace libatoll {
namespace {

// About the most device memory that a reduction borrows.
constexpr std::size_t kMostScratch = 256 << 20;
constexpr std::size_t kAlignment = 256;
// NCCL notices a dead peer about when the coordinator does, and only the coordinator can name it.
constexpr auto kTimeToExplain = std::chrono::seconds(2);

// Gives every peer's value, by rank.
template <class T>
std::vector<T> share(Wire& wire, const T& own) {
  std::vector<T> all(wire.size(), own);
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  for (std::size_t rank = 0; rank < wire.size(); ++rank) {
    if (rank == wire.rank()) continue;
    outgoing.push_back(Outgoing::of(rank, std::as_bytes(std::span{&own, 1})));
    incoming.push_back(Incoming::of(rank, std::as_writable_bytes(std::span{&all[rank], 1})));
  }
  transfer(wire, outgoing, incoming);
  return all;
}

}  // namespace

bool DeviceLinks::wanted(const Place& place) {
  if (place.on_host() || use_ == Use::never) return false;
  try {
    engines::load_nccl();
  } catch (const Error& error) {
    if (required_) throw;
    log::info("GPU tensors go through host memory: {}", error.what());
    give_up();
  }
  return use_ != Use::never;
}

bool DeviceLinks::linked(const Wire& wire, const Place& place) const {
  return communicator_ && gpu_ == place.gpu && members_ == wire.participants();
}

bool DeviceLinks::run(Wire& wire, const Place& place, const std::function<void()>& queue) {
  const std::vector<char> answers = share<char>(wire, linked(wire, place) ? 1 : 0);
  return run(wire, place, std::ranges::count(answers, 0) == 0, queue);
}

bool DeviceLinks::run(Wire& wire, const Place& place, bool all_linked,
                      const std::function<void()>& queue) {
  if (wire.size() == 1) {
    queue();
    return true;
  }
  bool usable = all_linked;
  std::optional<std::string> failure;
  try {
    usable = usable || connect(wire, place);
    if (usable) {
      queue();
      await_stream(wire, place);
      // NCCL may still be sending for a kernel that has ended, so none may leave before all are
      // done.
      share(wire, std::byte{});
    }
  } catch (const Error& error) {
    reset();
    if (typeid(error) != typeid(Error)) throw;
    failure = error.what();
  } catch (...) {
    reset();
    throw;
  }
  if (!failure) return usable;

  const net::Duration deadline = wire.now() + kTimeToExplain;
  await(wire, [&] { return wire.now() > deadline; });
  give_up();
  throw Failed(*failure + ". GPU tensors go through host memory from now on");
}

// Growing frees memory, which waits for the whole device, so NCCL must be done first.
std::byte* DeviceLinks::packing_room(Wire& wire, const Place& place, std::size_t bytes) {
  if (wire.size() > 1) await_stream(wire, place);
  return packed_.fit(place, bytes);
}

bool DeviceLinks::connect(Wire& wire, const Place& place) {
  reset();
  gpu_ = place.gpu;
  const engines::DeviceEngine& engine = engines::load_nccl();

  const std::string key = engine.device_key(place.gpu);
  const std::vector devices = share(wire, hash(std::as_bytes(std::span{key})));
  if (std::set(devices.begin(), devices.end()).size() < devices.size()) {
    if (required_)
      throw Refused(
          "NCCL needs a GPU for each peer, and two peers share one; use the stream engine");
    give_up();
    return false;
  }

  std::array<std::byte, engines::DeviceEngine::kIdBytes> id{};
  if (wire.rank() == 0) engine.make_id(id);
  id = share(wire, id)[0];
  std::string failure = "NCCL failed in its set-up on another peer";
  bool works = false;
  try {
    communicator_ =
        engine.connect(id, static_cast<int>(wire.rank()), static_cast<int>(wire.size()), place.gpu);
    works = try_out(wire, place);
  } catch (const Error& error) {
    if (typeid(error) != typeid(Error)) throw;
    failure = error.what();
  }
  if (std::ranges::count(share<char>(wire, works ? 1 : 0), 0) == 0) {
    members_ = wire.participants();
    used_ = true;
    return true;
  }
  if (required_) throw Error(failure);
  reset();
  give_up();
  log::warning("GPU tensors go through host memory: {}", failure);
  return false;
}

// NCCL connects peers at their first call, so only a call shows whether it works. A peer on which
// it does not says so over the links, while the others still wait for it in NCCL.
bool DeviceLinks::try_out(Wire& wire, const Place& place) {
  bool another_failed = false;
  const auto survives = [&](const std::function<bool()>& done) {
    await(wire, [&] {
      for (std::size_t rank = 0; rank < wire.size(); ++rank) {
        const auto answer = rank != wire.rank() ? wire.peek(rank) : std::nullopt;
        another_failed |= answer && !answer->bytes.empty() && answer->bytes[0] == std::byte{};
      }
      return another_failed || (communicator_->queued() && done());
    });
    return !another_failed;
  };
  scratch_.fit(place, kAlignment);
  if (!survives([] { return true; })) return false;
  communicator_->allreduce({scratch_.get(), DType::uint8, {1}, place}, scratch_.get(), Op::max);
  if (!survives([] { return true; })) return false;
  const auto end = kernels::record(place);
  return survives([&] { return end->done(); });
}

void DeviceLinks::await(Wire& wire, const std::function<bool()>& done) {
  wire.drive([&] { return done() ? Wire::Progress::done : Wire::Progress::polling; });
}

void DeviceLinks::await_queued(Wire& wire) {
  if (wire.size() > 1) await(wire, [this] { return communicator_->queued(); });
}

void DeviceLinks::await_stream(Wire& wire, const Place& place) {
  await_queued(wire);
  const auto end = kernels::record(place);
  await(wire, [&] { return communicator_->queued() && end->done(); });
}

void DeviceLinks::hop(Wire& wire, const Place& place, std::span<const Transfer> sends,
                      std::span<const Transfer> receives) {
  communicator_->exchange(place, sends, receives);
  for (const Transfer& send : sends) wire.count_sent(send.bytes);
}

// `parts` are this peer's contributions, by the rank that combines them.
void DeviceLinks::gather_and_combine(Wire& wire, const TensorView& in,
                                     std::span<const Transfer> parts,
                                     const std::vector<bool>& contributes, std::size_t offset,
                                     const Combine& combine) {
  const std::size_t self = wire.rank();
  const Transfer& own = parts[self];
  const std::size_t stride = (own.bytes + kAlignment - 1) / kAlignment * kAlignment;
  await_stream(wire, in.place);  // The scratch may be freed, which waits for the whole device.
  std::byte* const inboxes = scratch_.fit(in.place, stride * wire.size());

  std::vector<const std::byte*> contributions;
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (std::size_t rank = 0; rank < wire.size(); ++rank) {
    std::byte* const inbox = inboxes + rank * stride;
    if (contributes[rank]) contributions.push_back(rank == self ? own.data : inbox);
    if (rank == self) continue;
    if (contributes[self]) sends.push_back(parts[rank]);
    if (contributes[rank]) receives.push_back({rank, inbox, own.bytes});
  }
  hop(wire, in.place, sends, receives);
  // A kernel's first launch loads it, and that may wait for the whole device.
  await_stream(wire, in.place);
  if (own.bytes > 0) combine(offset, own.bytes, contributions);
}

void DeviceLinks::reduce_in_two_hops(Wire& wire, const TensorView& in, std::byte* out,
                                     std::size_t unit, const std::vector<bool>& contributes,
                                     const Combine& combine) {
  auto* const from = static_cast<std::byte*>(in.data);
  const std::size_t total = in.bytes();
  const std::size_t size = wire.size();
  const std::size_t self = wire.rank();
  if (size == 1) return combine(0, total, std::array<const std::byte*, 1>{from});

  const std::size_t part = (std::min(total, kMostScratch) / size / unit + 1) * unit;
  for (std::size_t start = 0; start < total; start += part * size) {
    const auto offset_of = [&](std::size_t owner) { return std::min(start + owner * part, total); };
    const auto part_of = [&](std::byte* array, std::size_t owner, std::size_t peer) {
      return Transfer{peer, array + offset_of(owner), offset_of(owner + 1) - offset_of(owner)};
    };
    std::vector<Transfer> parts;
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    for (std::size_t rank = 0; rank < size; ++rank) {
      parts.push_back(part_of(from, rank, rank));
      if (rank == self) continue;
      sends.push_back(part_of(out, self, rank));
      receives.push_back(part_of(out, rank, rank));
    }
    gather_and_combine(wire, in, parts, contributes, offset_of(self), combine);
    hop(wire, in.place, sends, receives);
    await_queued(wire);
  }
}

void DeviceLinks::reduce_shares(Wire& wire, const TensorView& in,
                                std::span<const std::size_t> offsets, const Combine& combine) {
  auto* const from = static_cast<std::byte*>(in.data);
  const std::size_t size = wire.size();
  if (size == 1) return combine(0, in.bytes(), std::array<const std::byte*, 1>{from});

  const std::size_t most = (kMostScratch / size / kAlignment + 1) * kAlignment;
  for (std::size_t done = 0;; done += most) {
    std::vector<Transfer> parts;
    for (std::size_t rank = 0; rank < size; ++rank) {
      const std::size_t start = std::min(offsets[rank] + done, offsets[rank + 1]);
      parts.push_back({rank, from + start, std::min(most, offsets[rank + 1] - start)});
    }
    if (std::ranges::all_of(parts, std::logical_not{}, &Transfer::bytes)) return;
    gather_and_combine(wire, in, parts, std::vector<bool>(size, true), done, combine);
  }
}

}  // namespace libatoll
