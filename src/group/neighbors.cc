// Who meets whom in a neighbor operation, and what comes of it.

#include "group/neighbors.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "base/scope.h"
#include "group/arrays.h"
#include "group/mixing.h"

namespace libatoll::neighbors {
namespace {

using topology::Edge;
using topology::Neighborhood;

void check_given(const Neighborhood& given, int rank, int size, const char* noun) {
  for (const std::vector<Edge>* edges : {&given.in, &given.out}) {
    std::vector<bool> named(size);
    for (const auto [other, weight] : *edges) {
      std::string fault;
      if (other < 0 || other >= size) {
        fault = fmt::format("the {}s are 0 to {}", noun, size - 1);
      } else if (other == rank) {
        fault = "that is this peer's own, whose weight is self_weight";
      } else if (named[other]) {
        fault = "it is named twice";
      } else if (!std::isfinite(weight)) {
        fault = fmt::format("its weight is {}", weight);
      }
      if (!fault.empty()) {
        throw std::invalid_argument(
            fmt::format("{} {} cannot be a neighbor: {}", noun, other, fault));
      }
      named[other] = true;
    }
  }
  if (!std::isfinite(given.self)) throw std::invalid_argument("self_weight must be finite");
}

Neighborhood neighborhood_of(const Neighbors& neighbors, std::size_t rank, std::size_t size) {
  if (!neighbors.graph) {
    check_given(neighbors.given, static_cast<int>(rank), static_cast<int>(size),
                neighbors.two_level ? "host" : "rank");
    return neighbors.given;
  }
  if (!neighbors.step && neighbors.graph->varies()) {
    throw std::invalid_argument(
        fmt::format("{} varies from step to step, so the call needs a step, the same on every peer",
                    neighbors.graph->description()));
  }
  return neighbors.graph->at(static_cast<int>(rank), static_cast<int>(size),
                             neighbors.step.value_or(0));
}

// In rank order.
std::vector<Partner> partners_in(const Neighborhood& edges) {
  std::vector<Partner> partners;
  partners.reserve(edges.in.size() + edges.out.size());
  for (const auto [rank, weight] : edges.in) {
    partners.push_back({.rank = static_cast<std::size_t>(rank), .takes = weight});
  }
  for (const auto [rank, weight] : edges.out) {
    partners.push_back({.rank = static_cast<std::size_t>(rank), .gives = weight});
  }
  std::ranges::sort(partners, {}, [](auto& one) { return std::pair{one.rank, !one.takes}; });
  for (std::size_t i = 1; i < partners.size(); ++i) {
    if (partners[i].rank == partners[i - 1].rank) partners[i - 1].gives = partners[i].gives;
  }
  const auto doubles = std::ranges::unique(partners, {}, &Partner::rank);
  partners.erase(doubles.begin(), doubles.end());
  return partners;
}

// One peer's part in a neighbor operation.
class NeighborCall {
 public:
  // Throws what is wrong with the call's neighbors, before any frame is sent.
  NeighborCall(Wire& wire, const Call& call) : wire_(wire), call_(call), agreement_(call) {
    if (!call.neighbors.two_level) {
      edges_ = neighborhood_of(call.neighbors, wire.rank(), wire.size());
      partners_ = partners_in(edges_);
    } else if (call.kind == Call::Kind::neighbor_allreduce) {
      plan_two_levels();
    } else {
      throw std::invalid_argument("only neighbor_allreduce has a two-level form");
    }
  }

  std::exception_ptr run() {
    std::vector<coordinator::PeerId> ids;
    for (const auto* some : {&partners_, &on_host_}) {
      for (const Partner& partner : *some) ids.push_back(wire_.id(partner.rank));
    }
    wire_.session().follow(ids);
    const std::function left_out = [this, &ids](coordinator::PeerId id) {
      return std::ranges::count(ids, id) == 0 && std::ranges::count(wire_.participants(), id) > 0;
    };
    const ScopedValue during_call(wire_.session().strays.left_out, left_out);

    // As in any collective, a fault counts only among peers that made the same call.
    const std::string fault = description::fault_in(call_, wire_.size());
    if (!fault.empty()) {
      Parcel nothing;
      partners_.insert(partners_.end(), on_host_.begin(), on_host_.end());
      failure_ = Meeting(wire_, agreement_, partners_, nothing, {}).failure();
    } else if (call_.kind == Call::Kind::neighbor_allgather) {
      gather();
    } else if (call_.neighbors.two_level) {
      mix_in_two_levels();
    } else {
      meet(call_, partners_, edges_.self);
    }
    if (!failure_.empty()) return std::make_exception_ptr(Mismatch(log::printable(failure_)));
    return fault.empty() ? nullptr : std::make_exception_ptr(std::invalid_argument(fault));
  }

 private:
  // Each host's first peer stands for it.
  void plan_two_levels() {
    const Terrain& terrain = wire_.terrain();
    const std::size_t host = terrain.host[wire_.rank()];
    std::vector<std::size_t> leaders;
    for (std::size_t rank = 0; rank < wire_.size(); ++rank) {
      if (terrain.host[rank] == leaders.size()) leaders.push_back(rank);
      if (terrain.host[rank] == host && rank != wire_.rank()) on_host_.push_back({rank});
    }
    edges_ = neighborhood_of(call_.neighbors, host, terrain.hosts);
    leads_ = leaders[host] == wire_.rank();
    if (!leads_) return on_host_.resize(1);
    partners_ = partners_in(edges_);
    for (Partner& partner : partners_) partner.rank = leaders[partner.rank];
  }

  // Only a peer with an `own_weight` gets a result. Partners that disagree are met no more.
  void meet(const Call& step, std::vector<Partner>& partners, std::optional<double> own_weight) {
    HostArrays arrays(wire_.session(), step);
    Parcel input = arrays.input(arrays.in());
    Meeting meeting(wire_, agreement_, partners, input, failure_);
    failure_ = meeting.failure();
    if (failure_.empty() && own_weight) {
      arrays.allocate_like_input();
      Parcel output = arrays.output(arrays.out());
      return mix(meeting, wire_.rank(), *own_weight, input, output, arrays.cold());
    }
    meeting.finish_and_discard();
    std::erase_if(partners, [&](const Partner& partner) {
      return !std::ranges::find(meeting.sides(), partner.rank, &Partner::rank)->agrees;
    });
  }

  // Values travel whole within a host. A failure goes on to all who would have had the values.
  void mix_in_two_levels() {
    Call step{.kind = call_.kind, .in = call_.in, .out = allocate(call_, call_.in)};
    const auto within_host = [&](bool inward, double weight) {
      const bool takes = inward == leads_;
      const double factor = agreement_.has_topology() ? weight : 1;
      for (Partner& partner : on_host_) {
        partner.takes = takes ? std::optional(weight) : std::nullopt;
        partner.gives = takes ? std::nullopt : std::optional(factor);
      }
      meet(step, on_host_, takes ? std::optional(inward ? weight : 0) : std::nullopt);
    };
    const Terrain& terrain = wire_.terrain();
    const auto peers = std::ranges::count(terrain.host, terrain.host[wire_.rank()]);
    if (peers > 1) {
      within_host(true, 1 / static_cast<double>(peers));
      step.in = step.out;
    }
    if (leads_) {
      step.options.compression = call_.options.compression;
      meet(step, partners_, edges_.self);
      step.options.compression = Compression::none;
    }
    if (!on_host_.empty()) within_host(false, 1);
  }

  void gather() {
    HostArrays arrays(wire_.session(), call_);
    Parcel input = arrays.input(arrays.in());
    Meeting meeting(wire_, agreement_, partners_, input, {});
    failure_ = meeting.failure();
    if (!failure_.empty()) return meeting.finish_and_discard();

    std::vector<Meeting::Side*> sources;
    Shares shares{std::vector(call_.in.size(), Shape{0})};
    for (const Edge& edge : edges_.in) {
      const auto rank = static_cast<std::size_t>(edge.rank);
      sources.push_back(&*std::ranges::lower_bound(meeting.sides(), rank, {}, &Partner::rank));
      const std::vector<TensorView>& theirs = sources.back()->arrays;
      wire_.require(theirs.size() == call_.in.size(), rank);
      for (std::size_t i = 0; i < theirs.size(); ++i) {
        const std::int64_t rows = theirs[i].shape.empty() ? 1 : theirs[i].shape[0];
        shares.offsets[i].push_back(shares.offsets[i].back() + rows);
      }
    }
    arrays.allocate(shares.like(call_.in), shares.rows());

    std::vector<Parcel> outputs;
    std::vector<std::vector<Parcel::Piece>> pieces;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      outputs.push_back(arrays.output(shares.of(i, arrays.out())));
      pieces.push_back(outputs[i].cut());
      wire_.require(pieces[i].size() == sources[i]->pieces, sources[i]->rank);
    }
    const bool cold = arrays.cold();
    meeting.finish([&] {
      auto progress = Wire::Progress::none;
      bool all = true;
      for (std::size_t i = 0; i < sources.size(); ++i) {
        Meeting::Side& side = *sources[i];
        if (side.received == side.pieces) continue;
        const Parcel::Piece& piece = pieces[i][side.received];
        if (const std::byte* values = meeting.peek(side, piece.bytes)) {
          outputs[i].write(piece, values, cold);
          meeting.release(side);
          progress = Wire::Progress::some;
        }
        all &= side.received == side.pieces;
      }
      return all ? Wire::Progress::done : progress;
    });
  }

  Wire& wire_;
  const Call& call_;
  const Agreement agreement_;
  Neighborhood edges_;
  std::vector<Partner> partners_;
  // In two levels: the others on the host of a peer that leads it, and else the one that does.
  std::vector<Partner> on_host_;
  bool leads_ = false;
  std::string failure_;
};

}  // namespace

std::exception_ptr perform(Wire& wire, const Call& call) {
  Session& session = wire.session();
  if (!session.strays.due) session.strays.due = wire.now();
  std::optional<NeighborCall> part;
  try {
    part.emplace(wire, call);
  } catch (const std::exception&) {
    return std::current_exception();  // The call keeps its place, and its neighbors are turned
                                      // away.
  }
  try {
    return part->run();
  } catch (const Session::Replaced&) {
    // Some peers may be past this call, so it cannot start again as other collectives do.
    session.await_view();
    throw Error(
        "the view changed in the middle of a neighbor operation; call heal() on every peer to go "
        "on, or make the call inside atomic()");
  }
}

}  // namespace libatoll::neighbors
