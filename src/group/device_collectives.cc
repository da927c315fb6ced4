#include "group/device_collectives.h"

#include <algorithm>

#include "group/run_collective.h"

namespace libatoll::collectives::on_device {
namespace {

using Transfer = engines::Communicator::Transfer;

constexpr std::size_t kAlignment = 256;

std::byte* bytes_of(const TensorView& view) { return static_cast<std::byte*>(view.data); }

void copy_within(const TensorView& in, std::byte* out) {
  if (out != in.data) kernels::copy_async(in.place, out, bytes_of(in), in.bytes());
}

bool run(Session& session, const Place& place, Call call,
         const std::function<void(Wire&, const Opening&)>& queue) {
  DeviceLinks& links = session.devices();
  bool ran = false;
  // It is decided for each view that the call is tried in. A peer alone needs no engine.
  const auto make_call = [&](const Wire& wire) -> std::optional<Call> {
    if (wire.size() > 1 && !links.wanted(place)) return std::nullopt;
    call.route = links.linked(wire, place) ? Call::Route::device : Call::Route::unlinked_device;
    return call;
  };
  run_collective(
      session, make_call, [](const Wire&) { return std::span<const std::byte>{}; },
      [&](Wire& wire, Opening& opening) {
        opening.release();
        const bool all_linked = opening.count(Call::Route::device) == wire.size();
        ran = links.run(wire, place, all_linked, [&] { queue(wire, opening); });
      });
  return ran;
}

}  // namespace

bool allreduce(Session& session, const TensorView& in, std::byte* out, Op op) {
  DeviceLinks& links = session.devices();
  return run(session, in.place, {Call::Kind::allreduce, in.dtype, op, 0, in.shape},
             [&](Wire& wire, const Opening&) {
               if (wire.size() > 1 && links.communicator().reduces(in.dtype, op)) {
                 return links.communicator().allreduce(in, out, op);
               }
               // Atoll's own kernel gives the bits that any other engine does.
               links.reduce_in_two_hops(
                   wire, in, out, kAlignment, std::vector<bool>(wire.size(), true),
                   [&](std::size_t offset, std::size_t bytes, auto contributions) {
                     kernels::reduce(in.place, in.dtype, op, contributions, out + offset,
                                     bytes / size_of(in.dtype), wire.pool());
                   });
             });
}

bool broadcast(Session& session, const TensorView& in, std::byte* out, int root) {
  return run(session, in.place, {Call::Kind::broadcast, in.dtype, Op::sum, root, in.shape},
             [&](Wire& wire, const Opening&) {
               wire.size() == 1 ? copy_within(in, out)
                                : session.devices().communicator().broadcast(in, out, root);
             });
}

bool allgather(Session& session, const TensorView& in,
               const std::function<void*(const Shape&)>& allocate) {
  return run(session, in.place, {Call::Kind::allgather, in.dtype, Op::sum, 0, in.shape},
             [&](Wire& wire, const Opening& opening) {
               const Gathered whole(wire, opening);
               auto* out = static_cast<std::byte*>(allocate(whole.shape));
               if (wire.size() == 1) return copy_within(in, out);

               std::vector<Transfer> sends;
               std::vector<Transfer> receives;
               for (std::size_t rank = 0; rank < wire.size(); ++rank) {
                 if (rank == wire.rank()) continue;
                 sends.push_back({rank, bytes_of(in), in.bytes()});
                 receives.push_back({rank, out + whole.offsets[rank], whole.bytes(rank)});
               }
               engines::Communicator& communicator = session.devices().communicator();
               const auto as_own = [&](const Transfer& part) { return part.bytes == in.bytes(); };
               if (std::ranges::all_of(receives, as_own)) return communicator.allgather(in, out);
               copy_within(in, out + whole.offsets[wire.rank()]);
               communicator.exchange(in.place, sends, receives);
             });
}

}  // namespace libatoll::collectives::on_device
