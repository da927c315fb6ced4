#include "group/device_collectives.h"

#include <algorithm>
#include <array>
#include <set>

#include "atoll/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "group/run_collective.h"
#include "group/transfer.h"

namespace libatoll {
namespace {

using Transfer = engines::Communicator::Transfer;

// The most device memory that a reduction borrows.
constexpr std::size_t kMostScratch = 256 << 20;
constexpr std::size_t kAlignment = 256;
// NCCL notices a dead peer about when the coordinator does, and only the coordinator can name it.
constexpr auto kTimeToExplain = std::chrono::seconds(2);

std::byte* bytes_of(const TensorView& view) { return static_cast<std::byte*>(view.data); }

void copy_within(const TensorView& in, std::byte* out) {
  if (out != in.data) kernels::copy_async(in.place, out, bytes_of(in), in.bytes());
}

// Every peer sends its element of `all`, and gets the others.
template <class T>
void swap_with_all(Wire& wire, std::vector<T>& all) {
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  for (std::size_t rank = 0; rank < wire.size(); ++rank) {
    if (rank == wire.rank()) continue;
    outgoing.push_back(Outgoing::of(rank, std::as_bytes(std::span{&all[wire.rank()], 1})));
    incoming.push_back(Incoming::of(rank, std::as_writable_bytes(std::span{&all[rank], 1})));
  }
  transfer(wire, outgoing, incoming);
}

}  // namespace

bool DeviceCollectives::wanted(const Place& place) {
  if (place.on_host()) return false;
  if (session_.standing().size == 1) return true;
  if (use_ == Use::never || declined_view_ == session_.view().epoch) return false;
  try {
    engines::load_nccl();
  } catch (const Error& error) {
    if (use_ == Use::always) throw;
    log::info("GPU tensors go through host memory: {}", error.what());
    use_ = Use::never;
  }
  return use_ != Use::never;
}

bool DeviceCollectives::run(const Place& place, Call call,
                            const std::function<void(Wire&, const Opening&)>& queue) {
  session_.require_view();
  if (!wanted(place)) return false;
  const auto make_call = [&] {
    const bool linked = communicator_ && view_ == session_.view().epoch && gpu_ == place.gpu;
    call.route = linked ? Call::Route::device : Call::Route::unlinked_device;
    return call;
  };
  bool possible = true;
  const auto body = [&](Wire& wire, Opening& opening) {
    opening.release();
    if (wire.size() == 1) return queue(wire, opening);
    try {
      possible = opening.count(Call::Route::device) == wire.size() || connect(wire, place.gpu);
      if (!possible) return;
      queue(wire, opening);
      await_queued(wire);
      await(wire, [&, end = std::shared_ptr(kernels::record(place))] {
        return communicator_->queued() && end->done();
      });
      // NCCL may still be sending for a kernel that has ended, so no peer may leave before all are
      // done.
      std::vector<std::byte> done(wire.size());
      swap_with_all(wire, done);
    } catch (...) {
      reset();
      throw;
    }
  };
  if (!run_collective(
          session_, make_call, [](const Wire&) { return std::span<const std::byte>{}; }, body)) {
    return false;
  }
  if (!possible && use_ == Use::always) {
    throw Error("NCCL needs a GPU for each peer, and two peers share one; use the stream engine");
  }
  if (!possible) declined_view_ = session_.view().epoch;
  return possible;
}

bool DeviceCollectives::connect(Wire& wire, int gpu) {
  reset();
  if (gpu != gpu_) scratch_bytes_ = 0;
  gpu_ = gpu;
  const engines::DeviceEngine& engine = engines::load_nccl();

  std::vector<std::uint64_t> devices(wire.size());
  const std::string key = engine.device_key(gpu);
  devices[wire.rank()] = hash(std::as_bytes(std::span{key}));
  swap_with_all(wire, devices);
  if (std::set(devices.begin(), devices.end()).size() < devices.size()) return false;

  std::vector<std::array<std::byte, engines::DeviceEngine::kIdBytes>> ids(wire.size());
  if (wire.rank() == 0) engine.make_id(ids[0]);
  swap_with_all(wire, ids);
  communicator_ =
      engine.connect(ids[0], static_cast<int>(wire.rank()), static_cast<int>(wire.size()), gpu);
  view_ = session_.view().epoch;
  await_queued(wire);
  used_ = true;
  return true;
}

void DeviceCollectives::await(Wire& wire, const std::function<bool()>& done) {
  std::exception_ptr failure;
  net::Duration deadline{};
  wire.drive([&] {
    if (failure && session_.env().now() > deadline) std::rethrow_exception(failure);
    try {
      if (!failure && done()) return Wire::Progress::done;
    } catch (const Error&) {
      failure = std::current_exception();
      deadline = session_.env().now() + kTimeToExplain;
    }
    return Wire::Progress::polling;
  });
}

void DeviceCollectives::await_queued(Wire& wire) {
  await(wire, [this] { return communicator_->queued(); });
}

// Each peer gathers one part from all, reduces it with Atoll's own kernel, and hands it out. The
// result has the bits that it has on any other engine.
void DeviceCollectives::reduce_in_two_hops(Wire& wire, const TensorView& in, std::byte* out,
                                           Op op) {
  const std::size_t size = wire.size();
  const std::size_t total = in.bytes();
  const std::size_t part = (std::min(total, kMostScratch) / size / kAlignment + 1) * kAlignment;
  if (scratch_bytes_ < part * size) {
    scratch_.reset();
    scratch_bytes_ = 0;
    scratch_ = kernels::allocate_scratch(in.place, std::bit_ceil(part) * size);
    scratch_bytes_ = std::bit_ceil(part) * size;
  }

  for (std::size_t start = 0; start < total; start += part * size) {
    const auto part_of = [&](std::byte* array, std::size_t owner, std::size_t peer) {
      const std::size_t offset = std::min(start + owner * part, total);
      return Transfer{peer, array + offset, std::min(part, total - offset)};
    };
    const Transfer own = part_of(bytes_of(in), wire.rank(), 0);
    std::vector<const std::byte*> inputs(size, own.data);
    std::array<std::vector<Transfer>, 2> sends;
    std::array<std::vector<Transfer>, 2> receives;
    for (std::size_t rank = 0; rank < size; ++rank) {
      if (rank == wire.rank()) continue;
      inputs[rank] = scratch_.get() + rank * part;
      sends[0].push_back(part_of(bytes_of(in), rank, rank));
      receives[0].push_back({rank, scratch_.get() + rank * part, own.bytes});
      sends[1].push_back(part_of(out, wire.rank(), rank));
      receives[1].push_back(part_of(out, rank, rank));
    }
    communicator_->exchange(in.place, sends[0], receives[0]);
    await_queued(wire);
    kernels::reduce(in.place, in.dtype, op, inputs, part_of(out, wire.rank(), 0).data,
                    own.bytes / size_of(in.dtype), wire.pool());
    communicator_->exchange(in.place, sends[1], receives[1]);
    await_queued(wire);
  }
}

bool DeviceCollectives::allreduce(const TensorView& in, std::byte* out, Op op) {
  return run(in.place, {Call::Kind::allreduce, in.dtype, op, 0, in.shape},
             [&](Wire& wire, const Opening&) {
               if (wire.size() == 1) return copy_within(in, out);
               if (communicator_->reduces(in.dtype, op))
                 return communicator_->allreduce(in, out, op);
               reduce_in_two_hops(wire, in, out, op);
             });
}

bool DeviceCollectives::broadcast(const TensorView& in, std::byte* out, int root) {
  return run(in.place, {Call::Kind::broadcast, in.dtype, Op::sum, root, in.shape},
             [&](Wire& wire, const Opening&) {
               wire.size() == 1 ? copy_within(in, out) : communicator_->broadcast(in, out, root);
             });
}

bool DeviceCollectives::allgather(const TensorView& in,
                                  const std::function<void*(const Shape&)>& allocate) {
  return run(in.place, {Call::Kind::allgather, in.dtype, Op::sum, 0, in.shape},
             [&](Wire& wire, const Opening& opening) {
               const Gathered whole(wire, opening);
               auto* out = static_cast<std::byte*>(allocate(whole.shape));
               std::vector<Transfer> sends;
               std::vector<Transfer> receives;
               for (std::size_t rank = 0; rank < wire.size(); ++rank) {
                 if (rank == wire.rank()) continue;
                 sends.push_back({rank, bytes_of(in), in.bytes()});
                 receives.push_back({rank, out + whole.offsets[rank], whole.bytes(rank)});
               }
               const auto as_own = [&](const Transfer& part) { return part.bytes == in.bytes(); };
               if (wire.size() > 1 && std::ranges::all_of(receives, as_own))
                 return communicator_->allgather(in, out);
               copy_within(in, out + whole.offsets[wire.rank()]);
               if (wire.size() > 1) communicator_->exchange(in.place, sends, receives);
             });
}

}  // namespace libatoll
