#include "group/collectives.h"

#include "group/direct_reduce.h"
#include "group/run_collective.h"
#include "group/transfer.h"
#include "kernels/reduce.h"

namespace libatoll::collectives {
namespace {

// One hop sends each peer everything, which beats two hops while this much leaves in all.
constexpr std::size_t kOneHopBytes = 128 << 10;
static_assert(kOneHopBytes <= net::kChunkBytes);

std::span<const std::byte> bytes_of(const TensorView& view) {
  return {static_cast<const std::byte*>(view.data), view.bytes()};
}

// The data if it goes with the opening, and else nothing.
std::span<const std::byte> at_once(bool one_hop, std::span<const std::byte> data, Pace& pace) {
  if (!one_hop) return {};
  pace.need(data);
  return data;
}

// Puts what is already on this peer in its place in a result of `total` bytes.
void place(std::byte* to, std::span<const std::byte> from, std::size_t total, Pace& pace) {
  if (to != from.data()) copy_part(to, from, total);
  pace.wrote({to, from.size()});
}

template <class Payload, class Body>
void run(Session& session, const Call& call, Payload payload, Body body) {
  run_collective(session, [&call](const Wire&) { return call; }, std::ref(payload), std::ref(body));
}

}  // namespace

void allreduce(Session& session, const TensorView& in, std::byte* out, Op op, Pace& pace) {
  const auto data = bytes_of(in);
  const auto one_hop = [&](const Wire& wire) {
    return data.size() * (wire.size() - 1) <= kOneHopBytes;
  };
  run(
      session, {Call::Kind::allreduce, in.dtype, op, 0, in.shape},
      [&](const Wire& wire) { return at_once(one_hop(wire), data, pace); },
      [&](Wire& wire, Opening& opening) {
        if (!one_hop(wire)) {
          opening.release();
          return reduce_directly(wire, in.dtype, op, data.data(), out, in.count(),
                                 std::vector<bool>(wire.size(), true), pace);
        }
        std::vector<const std::byte*> inputs(wire.size());
        for (std::size_t rank = 0; rank < wire.size(); ++rank) {
          wire.require(opening.payload(rank).size() == data.size(), rank);
          inputs[rank] = opening.payload(rank).data();
        }
        kernels::reduce(in.dtype, op, inputs, out, in.count(), wire.pool());
        pace.wrote({out, data.size()});
      });
}

void broadcast(Session& session, const TensorView& in, std::byte* out, int root, Pace& pace) {
  const auto data = bytes_of(in);
  const auto source = static_cast<std::size_t>(root);
  const bool one_hop = data.size() <= kOneHopBytes;
  run(
      session, {Call::Kind::broadcast, in.dtype, Op::sum, root, in.shape},
      [&](const Wire& wire) { return at_once(one_hop && wire.rank() == source, data, pace); },
      [&](Wire& wire, Opening& opening) {
        std::vector<Outgoing> outgoing;
        std::vector<Incoming> incoming;
        if (wire.rank() == source) {
          for (std::size_t rank = 0; rank < wire.size() && !one_hop; ++rank) {
            if (rank != source) outgoing.push_back(Outgoing::of(rank, data, pace));
          }
        } else if (one_hop) {
          wire.require(opening.payload(source).size() == data.size(), source);
          place(out, opening.payload(source), data.size(), pace);
        } else {
          incoming.push_back(Incoming::of(source, {out, data.size()}, pace));
        }
        opening.release();
        if (!one_hop) transfer(wire, outgoing, incoming);
        if (wire.rank() != source) return;
        pace.need(data);
        place(out, data, data.size(), pace);
      });
}

void allgather(Session& session, const TensorView& in,
               const std::function<void*(const Shape&)>& allocate, Pace& pace) {
  const auto data = bytes_of(in);
  const auto one_hop = [](std::size_t bytes) { return bytes <= kOneHopBytes; };
  run(
      session, {Call::Kind::allgather, in.dtype, Op::sum, 0, in.shape},
      [&](const Wire&) { return at_once(one_hop(data.size()), data, pace); },
      [&](Wire& wire, Opening& opening) {
        const Gathered whole(wire, opening);
        auto* out = static_cast<std::byte*>(allocate(whole.shape));
        std::vector<Outgoing> outgoing;
        std::vector<Incoming> incoming;
        for (std::size_t rank = 0; rank < wire.size(); ++rank) {
          if (rank == wire.rank()) continue;
          const std::span part{out + whole.offsets[rank], whole.bytes(rank)};
          if (!one_hop(data.size())) outgoing.push_back(Outgoing::of(rank, data, pace));
          if (one_hop(part.size())) {
            wire.require(opening.payload(rank).size() == part.size(), rank);
            place(part.data(), opening.payload(rank), part.size(), pace);
          } else {
            incoming.push_back(Incoming::of(rank, part, pace));
          }
        }
        opening.release();
        transfer(wire, outgoing, incoming);
        pace.need(data);
        place(out + whole.offsets[wire.rank()], data, whole.offsets.back(), pace);
      });
}

void barrier(Session& session) {
  run(
      session, {}, [](const Wire&) { return std::span<const std::byte>{}; },
      [](Wire&, Opening&) {});
}

}  // namespace libatoll::collectives
