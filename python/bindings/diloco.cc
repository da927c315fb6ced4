#include "atoll/diloco.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace libatoll::python {
namespace {

using namespace nb::literals;
using Callback = std::function<void()>;

// Python sees the run from the first on_round on, which comes while DiLoCo is still being made. The
// garbage collector must never commit a round.
class Run {
 public:
  Run(Group group, DiLoCoOptions options)
      : group_(std::move(group)), options_(std::move(options)) {}
  ~Run() {  // NOLINT(bugprone-exception-escape)
    if (owned_) owned_->abandon();
  }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  // `locate` gives (array, stream) for each name, and keeps the arrays alive until `written`.
  void join(const std::vector<std::pair<std::string, Role>>& names, const nb::callable& locate,
            Callback written, Callback repair, Callback on_round) {
    Model model{.written = std::move(written), .repair = std::move(repair)};
    model.locate = [locate = nb::cast<std::function<nb::list()>>(locate)] {
      const nb::gil_scoped_acquire lock;
      std::vector<TensorView> views;
      for (const nb::handle pair : locate()) {
        views.push_back(view_of(nb::cast<Array>(pair[0], false), nb::cast<Stream>(pair[1])));
      }
      return views;
    };
    const std::vector<TensorView> views = model.locate();
    for (const auto& [name, role] : names) {
      model.tensors.push_back({name, views.at(model.tensors.size()), role});
    }
    options_.on_round = [this, on_round = std::move(on_round)](DiLoCo& run) {
      visible_ = &run;
      on_round();
    };

    const WithoutGil unlocked;
    try {
      owned_ = std::make_unique<DiLoCo>(group_, std::move(model), options_);
    } catch (...) {
      visible_ = nullptr;
      throw;
    }
    visible_ = owned_.get();
  }

  DiLoCo& get() const {
    if (visible_ == nullptr) throw Error("the run has not started; enter its `with` block first");
    return *visible_;
  }

 private:
  Group group_;
  DiLoCoOptions options_;
  std::unique_ptr<DiLoCo> owned_;
  DiLoCo* visible_ = nullptr;
};

template <class Result, class... Args>
auto on_run(Result (DiLoCo::*method)(Args...)) {
  return [method](Run& run, Args... args) { return (run.get().*method)(args...); };
}

template <class Result>
auto on_run(Result (DiLoCo::*method)() const) {
  return [method](Run& run) { return (run.get().*method)(); };
}

}  // namespace

void bind_diloco(nb::module_& module) {
  nb::enum_<Role>(module, "Role")
      .value("trained", Role::trained)
      .value("frozen", Role::frozen)
      .value("buffer", Role::buffer);

  nb::class_<Round>(module, "Round")
      .def_ro("number", &Round::number)
      .def_ro("step", &Round::step)
      .def_ro("contributors", &Round::contributors)
      .def_ro("rejected", &Round::rejected)
      .def_ro("metrics", &Round::metrics)
      .def_ro("seconds", &Round::seconds)
      .def_ro("bytes_sent", &Round::bytes_sent);

  nb::class_<Run>(module, "DiLoCo")
      .def(
          "__init__",
          [](Run* run, const Group& group, std::int64_t sync_every, double outer_lr,
             double outer_momentum, std::optional<std::int64_t> outer_warmup,
             std::string_view compression, double weight, std::optional<bool> offload) {
            new (run) Run(group, {sync_every,
                                  outer_lr,
                                  outer_momentum,
                                  outer_warmup,
                                  parse_compression(compression),
                                  weight,
                                  {},
                                  offload});
          },
          "group"_a, "sync_every"_a, "outer_lr"_a, "outer_momentum"_a, "outer_warmup"_a.none(),
          "compression"_a, "weight"_a, "offload"_a.none())
      .def("join", &Run::join, "names"_a, "locate"_a, "written"_a, "repair"_a, "on_round"_a)
      .def("step", on_run(&DiLoCo::step), Unlocked())
      .def("finish", on_run(&DiLoCo::finish), Unlocked())
      .def("abandon", on_run(&DiLoCo::abandon), Unlocked())
      .def("swap_in_shared", on_run(&DiLoCo::swap_in_shared), Unlocked())
      .def("swap_out_shared", on_run(&DiLoCo::swap_out_shared), Unlocked())
      .def("parameters_moved", on_run(&DiLoCo::parameters_moved), Unlocked())
      .def("next_step", on_run(&DiLoCo::next_step), "total"_a)
      .def("stop", on_run(&DiLoCo::stop))
      .def("log", on_run(&DiLoCo::log), "key"_a, "value"_a)
      .def_prop_ro("finished", on_run(&DiLoCo::finished))
      .def_prop_ro("slots", on_run(&DiLoCo::slots))
      .def_prop_ro("id", on_run(&DiLoCo::id))
      .def_prop_ro("is_leader", on_run(&DiLoCo::is_leader))
      .def_prop_ro("step_count", on_run(&DiLoCo::step_count))
      .def_prop_ro("last_round", on_run(&DiLoCo::last_round))
      .def_prop_ro("fingerprint", on_run(&DiLoCo::fingerprint));
}

}  // namespace libatoll::python
