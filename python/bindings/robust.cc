#include "atoll/robust.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "robust/faults.h"

namespace libatoll::python {
namespace {

using namespace nb::literals;
using robust::Rule;
using MaybeArray = std::optional<Array>;

// The core's memory as a framework's array, which must not outlive the callback that gets it.
template <class Framework>
nb::object borrow(const TensorView& view) {
  using Code = nb::dlpack::dtype_code;
  const std::vector<std::size_t> shape(view.shape.begin(), view.shape.end());
  const nb::dlpack::dtype dtype{
      static_cast<std::uint8_t>(view.dtype == DType::bfloat16 ? Code::Bfloat : Code::Float),
      static_cast<std::uint8_t>(8 * size_of(view.dtype)), 1};
  const int device = view.place.on_host() ? nb::device::cpu::value : nb::device::cuda::value;
  return nb::ndarray<Framework>(view.data, shape.size(), shape.data(), {}, nullptr, dtype, device,
                                std::max(view.place.gpu, 0))
      .cast(nb::rv_policy::reference);
}

// nanobind's std::function takes the GIL to be copied or destroyed, so any thread may hold the
// rule.
Rule custom(std::function<void(nb::list, nb::object)> function, bool torch, int f,
            std::string name) {
  const auto wrap = torch ? borrow<nb::pytorch> : borrow<nb::numpy>;
  const auto call = [function = std::move(function), wrap](std::span<const TensorView> updates,
                                                           const TensorView& out) {
    const auto lock = take_gil([] { return std::make_unique<nb::gil_scoped_acquire>(); });
    nb::list arrays;
    for (const TensorView& update : updates) arrays.append(wrap(update));
    function(arrays, wrap(out));
  };
  return robust::Custom(call, f, std::move(name));
}

std::pair<std::vector<std::size_t>, std::vector<double>> call(
    const Rule& rule, const nb::list& updates, const Array& out, Stream stream, std::size_t threads,
    bool explained, const MaybeArray& at, const MaybeArray& reference, const MaybeArray& center,
    std::optional<double> lr, const std::optional<std::function<double()>>& loss) {
  const auto view = [&](const MaybeArray& array) {
    return array ? std::optional(view_of(*array, stream)) : std::nullopt;
  };
  robust::Context context{.at = view(at),
                          .lr = lr,
                          .reference = view(reference),
                          .center = view(center),
                          .threads = threads};
  if (loss) context.loss = [&](const TensorView&) { return (*loss)(); };
  const std::vector<TensorView> views = views_of(updates, stream);
  const TensorView result = view_of(out, stream);
  const WithoutGil unlocked;
  destination(result);
  if (!explained) {
    rule(views, result, context);
    return {};
  }
  auto [kept, scores] = rule.explain(views, result, context);
  return {std::move(kept), std::move(scores)};
}

template <class Made, class... Parameters>
Rule make(Parameters... parameters) {
  return Made(parameters...);
}

template <auto kFunction, class Parameter>
void on_updates(const nb::list& updates, const Parameter& parameter, const Array& out,
                Stream stream, std::size_t threads) {
  const std::vector<TensorView> views = views_of(updates, stream);
  const TensorView result = view_of(out, stream);
  const WithoutGil unlocked;
  destination(result);
  kFunction(views, parameter, result, threads);
}

}  // namespace

void bind_robust(nb::module_& module) {
  nb::class_<Rule>(module, "Rule")
      .def_static("mean", make<robust::Mean>)
      .def_static("median", make<robust::Median>)
      .def_static("trimmed_mean", make<robust::TrimmedMean, int>)
      .def_static("krum", make<robust::Krum, int, int>)
      .def_static("geometric_median", make<robust::GeometricMedian>)
      .def_static("centered_clip", make<robust::CenteredClip, double, int>)
      .def_static("custom", custom)
      .def_static("nearest_mix", make<robust::NearestMix, int, const Rule&>)
      .def_static("adaptive_clip", make<robust::AdaptiveClip, int, const Rule&>)
      .def_static(
          "zeno",
          [](std::optional<int> drop, std::optional<double> rho) -> Rule {
            return robust::Zeno({drop, rho});
          },
          "drop"_a.none(), "rho"_a.none())
      .def("description", &Rule::description)
      .def("tolerates", &Rule::tolerates)
      .def("call", call, "updates"_a, "out"_a.noconvert(), "stream"_a, "threads"_a, "explained"_a,
           "at"_a.noconvert() = nb::none(), "reference"_a.noconvert() = nb::none(),
           "center"_a.noconvert() = nb::none(), "lr"_a = nb::none(), "loss"_a = nb::none());

  module.def("weighted_sum", on_updates<robust::weighted_sum, std::vector<double>>, "updates"_a,
             "weights"_a, "out"_a.noconvert(), "stream"_a, "threads"_a);
  module.def("shifted_mean", on_updates<robust::shifted_mean, double>, "updates"_a, "deviations"_a,
             "out"_a.noconvert(), "stream"_a, "threads"_a);
  module.def(
      "typical_size",
      [](const Array& update, Stream stream, std::size_t threads) {
        const TensorView view = view_of(update, stream);
        const WithoutGil unlocked;
        return robust::typical_size(view, threads);
      },
      "update"_a.noconvert(), "stream"_a, "threads"_a);
}

}  // namespace libatoll::python
