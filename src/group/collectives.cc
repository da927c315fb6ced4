#include "group/collectives.h"

#include <fmt/core.h>

#include <algorithm>

#include "atoll/error.h"
#include "base/log.h"
#include "group/call.h"
#include "group/direct_reduce.h"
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

// These are checked only once all peers are known to have made the same call, so that a call that
// is wrong on one of them is a Mismatch on all.
std::string fault_in(const Call& call, std::size_t size) {
  if (call.op == Op::mean && !is_floating(call.dtype)) {
    return fmt::format("the mean of {} values may not be whole; cast them to a floating type",
                       to_string(call.dtype));
  }
  if (call.root < 0 || static_cast<std::size_t>(call.root) >= size) {
    return fmt::format("root is {}, and the ranks are 0 to {}", call.root, size - 1);
  }
  return {};
}

// Runs one collective. `payload` gives the data that goes with the opening, for a given wire.
template <class Payload, class Body>
void run(Session& session, const Call& call, Payload payload, Body body) {
  while (true) {
    std::string disagreement;
    std::string fault;
    try {
      session.open_collective();
      Wire wire(session);
      Opening opening(wire, call, payload(wire));
      disagreement = opening.disagreement();
      fault = fault_in(call, wire.size());
      if (disagreement.empty() && fault.empty()) body(wire, opening);
    } catch (const Session::Replaced&) {
      session.await_view();
      continue;
    } catch (...) {
      session.abandon_collective();
      throw;
    }
    session.complete_collective();
    if (!disagreement.empty()) throw Mismatch(log::printable(disagreement));
    if (!fault.empty()) throw std::invalid_argument(fault);
    return;
  }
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
          std::ranges::copy(opening.payload(source), out);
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
        TensorView whole{nullptr, in.dtype, in.shape.empty() ? Shape{1} : in.shape};
        whole.shape[0] = 1;
        const std::size_t row_bytes = whole.bytes();
        const auto rows = [&](std::size_t rank) {
          return in.shape.empty() ? 1 : opening.call(rank).shape[0];
        };
        whole.shape[0] = 0;
        for (std::size_t rank = 0; rank < wire.size(); ++rank) {
          wire.require(rows(rank) >= 0, rank);
          whole.shape[0] += rows(rank);
        }

        auto* next = static_cast<std::byte*>(allocate(whole.shape));
        std::byte* own = nullptr;
        std::vector<Outgoing> outgoing;
        std::vector<Incoming> incoming;
        for (std::size_t rank = 0; rank < wire.size(); ++rank) {
          const std::span<std::byte> part{next, rows(rank) * row_bytes};
          next += part.size();
          if (rank == wire.rank()) {
            own = part.data();
            continue;
          }
          if (!one_hop(data.size())) outgoing.push_back(Outgoing::of(rank, data));
          if (one_hop(part.size())) {
            wire.require(opening.payload(rank).size() == part.size(), rank);
            std::ranges::copy(opening.payload(rank), part.begin());
          } else {
            incoming.push_back(Incoming::of(rank, part));
          }
        }
        opening.release();
        transfer(wire, outgoing, incoming);
        copy_part(own, data, whole.bytes());
      });
}

void barrier(Session& session) {
  run(
      session, {}, [](const Wire&) { return std::span<const std::byte>{}; },
      [](Wire&, Opening&) {});
}

}  // namespace libatoll::collectives
