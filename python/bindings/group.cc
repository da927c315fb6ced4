#include "atoll/group.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"

namespace libatoll::python {
namespace {

using namespace nb::literals;

CallOptions options_of(std::string_view compression, std::optional<double> timeout,
                       std::string_view algorithm) {
  CallOptions options{parse_compression(compression), {}, parse_algorithm(algorithm)};
  if (timeout) options.timeout.emplace(*timeout);
  return options;
}

Neighbors given_neighbors(double own, const std::vector<std::pair<int, double>>& sources,
                          const std::vector<std::pair<int, double>>& destinations) {
  topology::Neighborhood given{own};
  for (const auto& [rank, weight] : sources) given.in.push_back({rank, weight});
  for (const auto& [rank, factor] : destinations) given.out.push_back({rank, factor});
  return given;
}

// `out` is None, True for in place, or arrays.
std::optional<Handle> make_call(Group& group, Call::Kind kind, const nb::list& in, Stream stream,
                                nb::handle out, nb::handle allocate, std::string form,
                                std::string_view op, int peer, std::int64_t tag,
                                std::optional<Shape> splits, std::string_view compression,
                                std::optional<double> timeout, std::string_view algorithm,
                                bool background, const Neighbors* neighbors) {
  Call call{.kind = kind,
            .in = views_of(in, stream),
            .op = parse_op(op),
            .peer = peer,
            .tag = tag,
            .splits = std::move(splits).value_or(Shape{}),
            .form = std::move(form),
            .options = options_of(compression, timeout, algorithm)};
  if (neighbors != nullptr) call.neighbors = *neighbors;
  if (nb::isinstance<nb::list>(out)) {
    call.out = views_of(nb::borrow<nb::list>(out), stream);
    std::ranges::for_each(call.out, destination);
  } else if (!out.is_none()) {
    call.out = call.in;
  }
  if (!allocate.is_none()) call.allocate = allocator(allocate);

  const WithoutGil unlocked;
  if (background) return group.start(std::move(call));
  group.call(call);
  return std::nullopt;
}

// PeerLost crosses Python code as a Python exception, and the core must still know it.
template <class... Args>
void run_block(const nb::callable& block, Args... args) {
  const nb::gil_scoped_acquire lock;
  try {
    block(args...);
  } catch (const nb::python_error& error) {
    if (!error.matches(nb::module_::import_("atoll.errors").attr("PeerLost"))) throw;
    throw PeerLost(nb::str(error.value()).c_str(),
                   nb::cast<std::vector<std::string>>(error.value().attr("peers")));
  }
}

}  // namespace

void check_signals() {
  const auto lock = take_gil([] { return std::make_unique<nb::gil_scoped_acquire>(); });
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void bind_group(nb::module_& module) {
  nb::enum_<Call::Kind>(module, "Kind")
      .value("barrier", Call::Kind::barrier)
      .value("allreduce", Call::Kind::allreduce)
      .value("reduce", Call::Kind::reduce)
      .value("reduce_scatter", Call::Kind::reduce_scatter)
      .value("broadcast", Call::Kind::broadcast)
      .value("allgather", Call::Kind::allgather)
      .value("alltoall", Call::Kind::alltoall)
      .value("send", Call::Kind::send)
      .value("recv", Call::Kind::recv)
      .value("neighbor_allreduce", Call::Kind::neighbor_allreduce)
      .value("neighbor_allgather", Call::Kind::neighbor_allgather);

  nb::class_<Neighbors>(module, "Neighbors")
      .def(nb::init<topology::Topology, std::optional<std::int64_t>>(), "graph"_a, "step"_a.none())
      .def_static("given", given_neighbors, "own"_a, "sources"_a, "destinations"_a)
      .def_rw("two_level", &Neighbors::two_level);

  nb::class_<Handle>(module, "Handle")
      .def("done", &Handle::done)
      .def("wait", &Handle::wait, Unlocked())
      .def("cancel", &Handle::cancel, Unlocked());

  nb::class_<Group>(module, "Group")
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def_prop_ro("local_rank", &Group::local_rank)
      .def_prop_ro("local_size", &Group::local_size)
      .def_prop_ro("name", &Group::name)
      .def_prop_ro("is_guest", &Group::is_guest)
      .def_prop_ro("slot", &Group::slot)
      .def_prop_ro("engine", &Group::engine)
      .def_prop_ro("closed", &Group::closed)
      .def_prop_ro("in_atomic", &Group::in_atomic)
      .def(
          "is_same",
          [](const Group& group, const Group& other) {
            return &group.session() == &other.session();
          },
          "other"_a)
      .def("call", &make_call, "kind"_a, "arrays"_a, "stream"_a, "out"_a.none(),
           "allocate"_a.none(), "form"_a, "op"_a, "peer"_a, "tag"_a, "splits"_a.none(),
           "compression"_a, "timeout"_a.none(), "algorithm"_a, "background"_a, "neighbors"_a.none())
      .def(
          "split",
          [](Group& group, std::optional<std::int64_t> color, std::int64_t key,
             std::optional<double> timeout) {
            return group.split(color, key, options_of("none", timeout, "auto"));
          },
          "color"_a.none(), "key"_a, "timeout"_a.none(), Unlocked())
      .def(
          "subgroup",
          [](Group& group, const std::vector<int>& ranks, const std::string& label) {
            return group.subgroup(ranks, label);
          },
          "ranks"_a, "label"_a, Unlocked())
      .def(
          "atomic",
          [](Group& group, const nb::callable& block) { group.atomic([&] { run_block(block); }); },
          "block"_a, Unlocked())
      .def("on_commit", &Group::on_commit, "action"_a)
      .def("heal", &Group::heal, Unlocked())
      .def("close", &Group::close, Unlocked());

  module.def(
      "spawn",
      [](const nb::callable& program, int peers, const nb::callable& on_interrupt) {
        spawn([&](const Group& group) { run_block(program, group); }, peers,
              [&] {
                try {
                  check_signals();
                } catch (const nb::python_error&) {
                  run_block(on_interrupt);
                  throw;
                }
              });
      },
      "program"_a, "peers"_a, "on_interrupt"_a, Unlocked());
  module.def(
      "interrupt_thread",
      [](unsigned long thread) { PyThreadState_SetAsyncExc(thread, PyExc_KeyboardInterrupt); },
      "thread"_a);

  module.def(
      "connect",
      [](std::string invite, std::string name, std::string engine, std::string listen,
         std::string advertise, double timeout, bool shared_memory) {
        return connect({std::move(invite), std::move(name), std::move(engine), std::move(listen),
                        std::move(advertise), std::chrono::duration<double>(timeout), shared_memory,
                        check_signals});
      },
      "invite"_a, "name"_a, "engine"_a, "listen"_a, "advertise"_a, "timeout"_a, "shared_memory"_a,
      Unlocked());
}

}  // namespace libatoll::python
