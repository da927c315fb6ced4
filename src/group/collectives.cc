#include "group/collectives.h"

#include "base/bytes.h"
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

template <class Payload, class Body>
void run(Session& session, const Call& call, Payload payload, Body body) {
  run_collective(session, [&call] { return call; }, std::ref(payload), std::ref(body));
}

}  // namespace

void allreduce(Session& session, const TensorView& in, std::byte* out, Op op) {
  const auto data = bytes_of(in);
  const auto one_hop = [&](const Wire& wire) {
    return data.size() * (wire.size() - 1) <= kOneHopBytes;
  };
  run(
      session, {Call::Kind::allreduce, in.dtype, op, 0, in.shape},
      [&](const Wire& wire) { return one_hop(wire) ? data : data.first(0); },
      [&](Wire& wire, Opening& opening) {
        if (!one_hop(wire)) {
          opening.release();
          return reduce_directly(wire, in.dtype, op, data.data(), out, in.count(),
                                 std::vector<bool>(wire.size(), true));
        }
        std::vector<const std::byte*> inputs(wire.size());
        for (std::size_t rank = 0; rank < wire.size(); ++rank) {
          wire.require(opening.payload(rank).size() == data.size(), rank);
          inputs[rank] = opening.payload(rank).data();
        }
        kernels::reduce(in.dtype, op, inputs, out, in.count(), wire.pool());
      });
}

void broadcast(Session& session, const TensorView& in, std::byte* out, int root) {
  const auto data = bytes_of(in);
  const auto source = static_cast<std::size_t>(root);
  const bool one_hop = data.size() <= kOneHopBytes;
  run(
      session, {Call::Kind::broadcast, in.dtype, Op::sum, root, in.shape},
      [&](const Wire& wire) { return one_hop && wire.rank() == source ? data : data.first(0); },
      [&](Wire& wire, Opening& opening) {
        std::vector<Outgoing> outgoing;
        std::vector<Incoming> incoming;
        if (wire.rank() == source) {
          for (std::size_t rank = 0; rank < wire.size() && !one_hop; ++rank) {
            if (rank != source) outgoing.push_back(Outgoing::of(rank, data));
          }
        } else if (one_hop) {
          wire.require(opening.payload(source).size() == data.size(), source);
          copy_bytes(out, opening.payload(source));
        } else {
          incoming.push_back(Incoming::of(source, {out, data.size()}));
        }
        opening.release();
        if (!one_hop) transfer(wire, outgoing, incoming);
        if (wire.rank() == source && out != data.data()) copy_part(out, data, data.size());
      });
}

void allgather(Session& session, const TensorView& in,
               const std::function<void*(const Shape&)>& allocate) {
  const auto data = bytes_of(in);
  const auto one_hop = [](std::size_t bytes) { return bytes <= kOneHopBytes; };
  run(
      session, {Call::Kind::allgather, in.dtype, Op::sum, 0, in.shape},
      [&](const Wire&) { return one_hop(data.size()) ? data : data.first(0); },
      [&](Wire& wire, Opening& opening) {
        const Gathered whole(wire, opening);
        auto* out = static_cast<std::byte*>(allocate(whole.shape));
        std::vector<Outgoing> outgoing;
        std::vector<Incoming> incoming;
        for (std::size_t rank = 0; rank < wire.size(); ++rank) {
          if (rank == wire.rank()) continue;
          const std::span part{out + whole.offsets[rank], whole.bytes(rank)};
          if (!one_hop(data.size())) outgoing.push_back(Outgoing::of(rank, data));
          if (one_hop(part.size())) {
            wire.require(opening.payload(rank).size() == part.size(), rank);
            copy_bytes(part.data(), opening.payload(rank));
          } else {
            incoming.push_back(Incoming::of(rank, part));
          }
        }
        opening.release();
        transfer(wire, outgoing, incoming);
        copy_part(out + whole.offsets[wire.rank()], data, whole.offsets.back());
      });
}

void barrier(Session& session) {
  run(
      session, {}, [](const Wire&) { return std::span<const std::byte>{}; },
      [](Wire&, Opening&) {});
}

}  // namespace libatoll::collectives
