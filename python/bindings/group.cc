#include "atoll/group.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "bindings.h"

namespace libatoll::python {
namespace {

using namespace nb::literals;

void check_signals() {
  const auto lock = take_gil([] { return std::make_unique<nb::gil_scoped_acquire>(); });
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// Filling a large new array in small pages takes longer than the collective does.
void* destination(const TensorView& view) {
  constexpr std::size_t kHugePage = 2 << 20;
  void* start = view.data;
  std::size_t bytes = view.bytes();
  if (view.place.on_host() && bytes >= 2 * kHugePage &&
      std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    ::madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return view.data;
}

void* destination(const TensorView& in, const std::optional<Array>& out) {
  if (!out) return in.data;
  const TensorView view = view_of(*out, 0);
  if (view.dtype != in.dtype || view.shape != in.shape || view.place.gpu != in.place.gpu) {
    throw std::invalid_argument("out must have the input's shape, dtype and device");
  }
  return destination(view);
}

// PeerLost crosses Python code as a Python exception, and the core must still know it.
void run_block(const nb::callable& block) {
  const nb::gil_scoped_acquire lock;
  try {
    block();
  } catch (const nb::python_error& error) {
    if (!error.matches(nb::module_::import_("atoll.errors").attr("PeerLost"))) throw;
    throw PeerLost(nb::str(error.value()).c_str(),
                   nb::cast<std::vector<std::string>>(error.value().attr("peers")));
  }
}

}  // namespace

void bind_group(nb::module_& module) {
  nb::class_<Group>(module, "Group")
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def_prop_ro("local_rank", &Group::local_rank)
      .def_prop_ro("local_size", &Group::local_size)
      .def_prop_ro("name", &Group::name)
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
      .def(
          "allreduce",
          [](Group& group, const Array& x, const std::optional<Array>& out, Stream stream,
             std::string_view op) {
            const TensorView in = view_of(x, stream);
            void* to = destination(in, out);
            const WithoutGil unlocked;
            group.allreduce(in, to, parse_op(op));
          },
          "x"_a.noconvert(), "out"_a.noconvert().none(), "stream"_a, "op"_a)
      .def(
          "broadcast",
          [](Group& group, const Array& x, const std::optional<Array>& out, Stream stream,
             int root) {
            const TensorView in = view_of(x, stream);
            void* to = destination(in, out);
            const WithoutGil unlocked;
            group.broadcast(in, to, root);
          },
          "x"_a.noconvert(), "out"_a.noconvert().none(), "stream"_a, "root"_a)
      .def(
          "allgather",
          [](Group& group, const Array& x, Stream stream, const nb::callable& allocate) {
            const TensorView in = view_of(x, stream);
            Array result;
            const WithoutGil unlocked;
            group.allgather(in, [&](const Shape& shape) {
              const nb::gil_scoped_acquire lock;
              result = nb::cast<Array>(allocate(shape), false);
              return destination({nullptr, in.dtype, shape, in.place}, result);
            });
          },
          "x"_a.noconvert(), "stream"_a, "allocate"_a)
      .def("barrier", &Group::barrier, Unlocked())
      .def(
          "atomic",
          [](Group& group, const nb::callable& block) { group.atomic([&] { run_block(block); }); },
          "block"_a, Unlocked())
      .def("on_commit", &Group::on_commit, "action"_a)
      .def("heal", &Group::heal, Unlocked())
      .def("close", &Group::close, Unlocked());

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
