#include "atoll/topology.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace libatoll::python {
namespace {

using namespace nb::literals;
using topology::Topology;
using Edges = std::vector<std::pair<int, double>>;

std::tuple<double, Edges, Edges> neighborhood(const Topology& graph, int rank, int peers,
                                              std::int64_t step) {
  const topology::Neighborhood found = graph.at(rank, peers, step);
  const auto pairs = [](const std::vector<topology::Edge>& edges) {
    Edges made;
    for (const topology::Edge& edge : edges) made.emplace_back(edge.rank, edge.weight);
    return made;
  };
  return {found.self, pairs(found.in), pairs(found.out)};
}

Topology of_arcs(int peers, const std::vector<std::tuple<int, int, double>>& given) {
  std::vector<topology::Arc> arcs;
  arcs.reserve(given.size());
  for (const auto& [from, to, weight] : given) arcs.push_back({from, to, weight});
  return topology::from_arcs(peers, arcs);
}

// nanobind's std::function takes the GIL to be copied or destroyed, so any thread may hold it.
Topology of_function(std::function<topology::Matrix(int, std::int64_t)> function,
                     std::int64_t period) {
  return topology::from_function(
      [function = std::move(function)](int peers, std::int64_t step) {
        const auto lock = take_gil([] { return std::make_unique<nb::gil_scoped_acquire>(); });
        return function(peers, step);
      },
      period);
}

}  // namespace

void bind_topology(nb::module_& module) {
  nb::class_<Topology>(module, "Topology")
      .def_static(
          "ring", [](bool directed) { return topology::ring({directed}); }, "directed"_a)
      .def_static(
          "exponential", [](bool one_peer) { return topology::exponential({one_peer}); },
          "one_peer"_a)
      .def_static("one_peer", topology::one_peer)
      .def_static("mesh", topology::mesh)
      .def_static("star", topology::star)
      .def_static("full", topology::full)
      .def_static("from_matrix", topology::from_matrix, "weights"_a)
      .def_static("from_arcs", of_arcs, "peers"_a, "arcs"_a)
      .def_static("from_function", of_function, "function"_a, "period"_a)
      .def("description", &Topology::description)
      .def("size", &Topology::size)
      .def("period", &Topology::period, "peers"_a)
      .def("at", neighborhood, "rank"_a, "peers"_a, "step"_a)
      .def("matrix", &Topology::matrix, "peers"_a, "step"_a)
      .def("is_symmetric", &Topology::is_symmetric, "peers"_a)
      .def("is_doubly_stochastic", &Topology::is_doubly_stochastic, "peers"_a)
      .def("spectral_gap", &Topology::spectral_gap, "peers"_a, Unlocked())
      .def(
          "among",
          [](const Topology& graph, const std::vector<int>& ranks) { return graph.among(ranks); },
          "ranks"_a);
}

}  // namespace libatoll::python
