#include "atoll/window.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "atoll/group.h"
#include "bindings.h"

namespace libatoll::python {
namespace {

using namespace nb::literals;
using Seconds = std::optional<double>;

Window::Limit limit_of(Seconds timeout) {
  return timeout ? Window::Limit(std::in_place, *timeout) : std::nullopt;
}

WindowArrays results_of(const nb::list& arrays, Stream stream, std::string form) {
  WindowArrays out(views_of(arrays, stream), std::move(form));
  std::ranges::for_each(out.views, destination);
  return out;
}

template <auto kCall>
void write(Window& window, const nb::list& x, Stream stream, std::string form,
           const Window::Weights& weights) {
  const WindowArrays arrays(views_of(x, stream), std::move(form));
  const WithoutGil unlocked;
  (window.*kCall)(arrays, weights);
}

template <auto kCall>
void mix(Window& window, const nb::list& x, const nb::list& out, Stream stream,
         const std::string& form, const Window::Weights& weights) {
  const WindowArrays arrays(views_of(x, stream), form);
  const WindowArrays results = results_of(out, stream, form);
  const WithoutGil unlocked;
  (window.*kCall)(arrays, results, weights);
}

template <auto kCall>
auto wait(Window& window, Seconds timeout) {
  const WithoutGil unlocked;
  return (window.*kCall)(limit_of(timeout));
}

// With no rank, it collects.
void read(Window& window, std::optional<int> rank, const nb::list& out, Stream stream,
          std::string form) {
  const WindowArrays results = results_of(out, stream, std::move(form));
  const WithoutGil unlocked;
  rank ? window.read(*rank, results) : window.collect(results);
}

Window open(Group& group, const nb::list& x, Stream stream, std::string form,
            const topology::Topology& topology, bool zero, Seconds timeout) {
  const WindowArrays arrays(views_of(x, stream), std::move(form));
  const WithoutGil unlocked;
  return group.window(arrays, topology, zero, {.timeout = limit_of(timeout)});
}

std::map<int, std::pair<std::int64_t, double>> stamps(const Window& window) {
  std::map<int, std::pair<std::int64_t, double>> all;
  for (const auto& [rank, stamp] : window.stamps()) all[rank] = {stamp.version, stamp.age.count()};
  return all;
}

}  // namespace

void bind_window(nb::module_& module) {
  nb::class_<Window>(module, "Window")
      .def_static("open", open, "group"_a, "x"_a, "stream"_a, "form"_a, "topology"_a, "zero"_a,
                  "timeout"_a.none())
      .def("put", write<&Window::put>, "x"_a, "stream"_a, "form"_a, "weights"_a.none())
      .def("accumulate", write<&Window::accumulate>, "x"_a, "stream"_a, "form"_a,
           "weights"_a.none())
      .def("update", mix<&Window::update>, "x"_a, "out"_a, "stream"_a, "form"_a, "weights"_a.none())
      .def("push_sum", mix<&Window::push_sum>, "x"_a, "out"_a, "stream"_a, "form"_a,
           "shares"_a.none())
      .def("read", read, "rank"_a.none(), "out"_a, "stream"_a, "form"_a)
      .def("get", wait<&Window::get>, "timeout"_a.none())
      .def("flush", wait<&Window::flush>, "timeout"_a.none())
      .def("close", wait<&Window::close>, "timeout"_a.none())
      .def("abandon", &Window::abandon, Unlocked())
      .def("weight", &Window::weight, Unlocked())
      .def("stamps", stamps, Unlocked())
      .def("out_neighbors", &Window::out_neighbors, Unlocked())
      .def("lost", &Window::lost, Unlocked());
}

}  // namespace libatoll::python
