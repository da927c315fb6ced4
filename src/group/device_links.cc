#include "group/device_links.h"

#include <algorithm>
#include <array>
#include <set>

#include "atoll/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "group/transfer.h"

namespace libatoll {
namespace {

using Transfer = engines::Communicator::Transfer;

// About the most device memory that a reduction borrows.
constexpr std::size_t kMostScratch = 256 << 20;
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
  try {
    if (!all_linked && !connect(wire, place.gpu)) return false;
    queue();
    await_stream(wire, place);
    // NCCL may still be sending for a kernel that has ended, so no peer may leave before all are
    // done.
    share(wire, std::byte{});
  } catch (...) {
    reset();
    throw;
  }
  return true;
}

bool DeviceLinks::connect(Wire& wire, int gpu) {
  reset();
  if (std::exchange(gpu_, gpu) != gpu) scratch_bytes_ = 0;
  const engines::DeviceEngine& engine = engines::load_nccl();

  const std::string key = engine.device_key(gpu);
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
  communicator_ =
      engine.connect(id, static_cast<int>(wire.rank()), static_cast<int>(wire.size()), gpu);
  members_ = wire.participants();
  await_queued(wire);
  used_ = true;
  return true;
}

void DeviceLinks::await(Wire& wire, const std::function<bool()>& done) {
  std::exception_ptr failure;
  net::Duration deadline{};
  wire.drive([&] {
    if (failure && wire.now() > deadline) std::rethrow_exception(failure);
    try {
      if (!failure && done()) return Wire::Progress::done;
    } catch (const Error&) {
      failure = std::current_exception();
      deadline = wire.now() + kTimeToExplain;
    }
    return Wire::Progress::polling;
  });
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
  if (scratch_bytes_ < part * size) {
    const std::size_t bytes = std::max(part * size, std::min(2 * scratch_bytes_, kMostScratch));
    scratch_.reset();
    scratch_bytes_ = 0;
    scratch_ = kernels::allocate_scratch(in.place, bytes);
    scratch_bytes_ = bytes;
  }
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
      std::byte* const inbox = scratch_.get() + rank * part;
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
