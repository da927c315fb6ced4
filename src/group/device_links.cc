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

using Transfer = engines::Communicator::Transfer;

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
  throw Failed(*failure);
}

void DeviceLinks::fit_scratch(const Place& place, std::size_t bytes) {
  if (bytes <= scratch_bytes_) return;
  bytes = std::max(bytes, std::min(2 * scratch_bytes_, kMostScratch));
  scratch_.reset();
  scratch_bytes_ = 0;
  scratch_ = kernels::allocate_scratch(place, bytes);
  scratch_bytes_ = bytes;
}

bool DeviceLinks::connect(Wire& wire, const Place& place) {
  reset();
  if (std::exchange(gpu_, place.gpu) != place.gpu) scratch_bytes_ = 0;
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
  fit_scratch(place, kAlignment);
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
  await(wire, [this] { return communicator_->queued(); });
}

void DeviceLinks::await_stream(Wire& wire, const Place& place) {
  await_queued(wire);
  const auto end = kernels::record(place);
  await(wire, [&] { return communicator_->queued() && end->done(); });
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
  const std::size_t stride = (part + kAlignment - 1) / kAlignment * kAlignment;
  fit_scratch(in.place, stride * size);
  const auto hop = [&](const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) {
    communicator_->exchange(in.place, sends, receives);
    for (const Transfer& send : sends) wire.count_sent(send.bytes);
  };

  for (std::size_t start = 0; start < total; start += part * size) {
    const auto offset_of = [&](std::size_t owner) { return std::min(start + owner * part, total); };
    const auto part_of = [&](std::byte* array, std::size_t owner, std::size_t peer) {
      return Transfer{peer, array + offset_of(owner), offset_of(owner + 1) - offset_of(owner)};
    };
    const Transfer own = part_of(from, self, self);
    std::vector<const std::byte*> contributions;
    std::array<std::vector<Transfer>, 2> sends;
    std::array<std::vector<Transfer>, 2> receives;
    for (std::size_t rank = 0; rank < size; ++rank) {
      std::byte* const inbox = scratch_.get() + rank * stride;
      if (contributes[rank]) contributions.push_back(rank == self ? own.data : inbox);
      if (rank == self) continue;
      if (contributes[self]) sends[0].push_back(part_of(from, rank, rank));
      if (contributes[rank]) receives[0].push_back({rank, inbox, own.bytes});
      sends[1].push_back(part_of(out, self, rank));
      receives[1].push_back(part_of(out, rank, rank));
    }
    hop(sends[0], receives[0]);
    // A kernel's first launch loads it, and that may wait for the whole device.
    await_stream(wire, in.place);
    if (own.bytes > 0) combine(offset_of(self), own.bytes, contributions);
    hop(sends[1], receives[1]);
    await_queued(wire);
  }
}

}  // namespace libatoll
