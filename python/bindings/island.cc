#include "atoll/island.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/log.h"
#include "bindings.h"

namespace libatoll::python {

void bind_island(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Island>(module, "Island")
      .def(
          "__init__",
          [](Island* island, int rank, int size, decltype(IslandOptions::allgather) allgather,
             std::function<Group()> connect) {
            const IslandOptions options{rank, size, std::move(allgather), std::move(connect),
                                        check_signals};
            const WithoutGil unlocked;
            new (island) Island(options);
          },
          "rank"_a, "size"_a, "allgather"_a, "connect"_a)
      .def_prop_ro("group", &Island::group)
      .def("fail", &Island::fail, Unlocked());

  module.def(
      "connect_among",
      [](std::string name, int number, int islands) {
        return connect({.name = std::move(name),
                        .check_interrupt = check_signals,
                        .among = std::pair(number, islands)});
      },
      "name"_a, "number"_a, "islands"_a, Unlocked());
  module.def("warn", [](const std::string& text) { log::warning("{}", text); }, "text"_a);
}

}  // namespace libatoll::python
