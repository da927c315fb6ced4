#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "atoll/data_parallel.h"
#include "atoll/diloco.h"
#include "atoll/gossip.h"
#include "bindings.h"

namespace libatoll::python {
namespace {

using namespace nb::literals;
using Callback = std::function<void()>;
using Names = std::vector<std::pair<std::string, Role>>;
using Exports =
    std::vector<std::tuple<std::string, std::string, std::string, std::optional<Shape>>>;

// Python sees the run from the first on_round on, which comes while it is still being made. The
// garbage collector must never commit a round.
class AnyRun {
 public:
  explicit AnyRun(Group group) : group_(std::move(group)) {}
  ~AnyRun() {  // NOLINT(bugprone-exception-escape)
    if (owned_) owned_->abandon();
  }
  AnyRun(const AnyRun&) = delete;
  AnyRun& operator=(const AnyRun&) = delete;

  Run& get() const {
    if (visible_ == nullptr) throw Error("the run has not started; enter its `with` block first");
    return *visible_;
  }

 protected:
  bool started() const { return visible_ != nullptr; }
  Group& group() { return group_; }

  template <class Strategy, class Options>
  void open(Model model, Options options, Callback on_round) {
    options.on_round = [this, on_round = std::move(on_round)](Strategy& run) {
      visible_ = &run;
      on_round();
    };
    const WithoutGil unlocked;
    try {
      owned_ = std::make_unique<Strategy>(group_, std::move(model), std::move(options));
    } catch (...) {
      visible_ = nullptr;
      throw;
    }
    visible_ = owned_.get();
  }

 private:
  Group group_;
  std::unique_ptr<Run> owned_;
  Run* visible_ = nullptr;
};

// They are pairs of an array and its stream.
std::vector<TensorView> located(const nb::list& pairs) {
  std::vector<TensorView> views;
  for (const nb::handle pair : pairs) {
    views.push_back(view_of(nb::cast<Array>(pair[0], false), nb::cast<Stream>(pair[1])));
  }
  return views;
}

// `locate` gives a pair for each name, and keeps the arrays alive until `written`.
Model model_of(const Names& names, const nb::callable& locate, Callback written, Callback repair) {
  Model model{.written = std::move(written), .repair = std::move(repair)};
  model.locate = [locate = nb::cast<std::function<nb::list()>>(locate)] {
    const nb::gil_scoped_acquire lock;
    return located(locate());
  };
  const std::vector<TensorView> views = model.locate();
  for (const auto& [name, role] : names) {
    model.tensors.push_back({name, views.at(model.tensors.size()), role});
  }
  return model;
}

// `save` gives a form, pairs and what keeps their arrays alive. `allocate` is as for a call.
Tracked tracked_of(const nb::callable& save, const nb::callable& allocate, Callback load) {
  const auto release = [](nb::object* owner) {
    const nb::gil_scoped_acquire lock;
    delete owner;
  };
  return {[release, save = nb::cast<std::function<nb::tuple()>>(save)] {
            const nb::gil_scoped_acquire lock;
            const nb::tuple saved = save();
            return ExtraState{nb::cast<std::string>(saved[0]),
                              located(nb::cast<nb::list>(saved[1])),
                              std::shared_ptr<nb::object>(new nb::object(saved[2]), release)};
          },
          [held = nb::cast<Callback>(allocate),
           make = allocator(allocate)](const Arrival& arrival) { make(arrival); },
          std::move(load)};
}

template <class Strategy, class Options>
class Wrapped : public AnyRun {
 public:
  Wrapped(Group group, Options options) : AnyRun(std::move(group)), options_(std::move(options)) {}

  void join(const Names& names, const nb::callable& locate, Callback written, Callback repair,
            Callback on_round) {
    open<Strategy>(model_of(names, locate, std::move(written), std::move(repair)), options_,
                   std::move(on_round));
  }
  Options& options() { return options_; }

  void save_to(const nb::bytes& folder, std::optional<double> every, std::optional<int> keep) {
    CheckpointOptions& checkpoint = options_.checkpoint;
    checkpoint.folder.assign(folder.c_str(), folder.size());
    if (every) checkpoint.every = std::chrono::duration<double>(*every);
    if (keep) checkpoint.keep = *keep;
  }

  void export_as(const Exports& exports) {
    for (const auto& [name, tensor, dtype, shape] : exports) {
      options_.checkpoint.exported.push_back({name, tensor, dtype, shape});
    }
  }

  void track(const std::string& name, const nb::callable& save, const nb::callable& allocate,
             Callback load) {
    Tracked object = tracked_of(save, allocate, std::move(load));
    const WithoutGil unlocked;
    if (started()) return get().track(name, std::move(object));
    options_.checkpoint.track(group(), name, std::move(object));
  }

  void track_optimizer(const nb::callable& save, const nb::callable& allocate, Callback load) {
    Tracked& optimizer = options_.checkpoint.tracked["inner-optimizer"];
    optimizer = tracked_of(save, allocate, std::move(load));
    optimizer.settled = true;
  }

  void set_rule(const robust::Rule& rule) { options_.defense.rule = rule; }
  void set_loss(std::function<double()> loss) { validation().loss = std::move(loss); }
  void set_rate(std::function<double()> rate) { validation().rate = std::move(rate); }
  void set_batch(const nb::callable& draw, const nb::callable& allocate, Callback load) {
    validation().batch = tracked_of(draw, allocate, std::move(load));
  }

  void set_transform(std::function<void(nb::object)> apply) {
    options_.transform = [apply = std::move(apply)](std::span<float> update) {
      const nb::gil_scoped_acquire lock;
      apply(nb::ndarray<nb::numpy, float>(update.data(), {update.size()})
                .cast(nb::rv_policy::reference));
    };
  }

  static auto bind(nb::module_& module, const char* name) {
    return nb::class_<Wrapped, AnyRun>(module, name)
        .def("save_to", &Wrapped::save_to, "folder"_a, "every"_a.none(), "keep"_a.none())
        .def("set_rule", &Wrapped::set_rule, "rule"_a)
        .def("set_loss", &Wrapped::set_loss, "loss"_a)
        .def("set_rate", &Wrapped::set_rate, "rate"_a)
        .def("set_batch", &Wrapped::set_batch, "draw"_a, "allocate"_a, "load"_a)
        .def("set_transform", &Wrapped::set_transform, "apply"_a)
        .def("export_as", &Wrapped::export_as, "exports"_a)
        .def("track", &Wrapped::track, "name"_a, "save"_a, "allocate"_a, "load"_a)
        .def("track_optimizer", &Wrapped::track_optimizer, "save"_a, "allocate"_a, "load"_a)
        .def("join", &Wrapped::join, "names"_a, "locate"_a, "written"_a, "repair"_a, "on_round"_a);
  }

 private:
  Validation& validation() { return options_.defense.validation; }

  Options options_;
};
using WrappedDiLoCo = Wrapped<DiLoCo, DiLoCoOptions>;
using WrappedGossip = Wrapped<Gossip, GossipOptions>;
using WrappedDataParallel = Wrapped<DataParallel, DataParallelOptions>;

template <class Strategy, class Result, class... Args>
auto on_run(Result (Strategy::*method)(Args...)) {
  return [method](AnyRun& run, Args... args) {
    return (static_cast<Strategy&>(run.get()).*method)(args...);
  };
}

template <class Strategy, class Result>
auto on_run(Result (Strategy::*method)() const) {
  return [method](AnyRun& run) { return (static_cast<Strategy&>(run.get()).*method)(); };
}

Grace grace_of(bool limited, std::optional<double> seconds) {
  if (seconds) return std::chrono::duration<double>(*seconds);
  return limited ? Grace::automatic() : Grace::none();
}

void bind_gossip(nb::module_& module) {
  using Steps = std::optional<std::int64_t>;
  WrappedGossip::bind(module, "Gossip")
      .def(
          "__init__",
          [](WrappedGossip* run, const Group& group, const topology::Topology& topology,
             std::optional<std::string_view> method, Steps sync_every, Steps average_every,
             std::string_view compression, std::optional<double> outer_lr,
             std::optional<double> outer_momentum, Steps outer_warmup, std::optional<int> quorum,
             bool limited, std::optional<double> grace) {
            const bool is_given = !limited || grace;
            new (run) WrappedGossip(
                group,
                {topology, method ? std::optional(parse_gossip_method(*method)) : std::nullopt,
                 sync_every, average_every, parse_compression(compression), outer_lr,
                 outer_momentum, outer_warmup, quorum,
                 is_given ? std::optional(grace_of(limited, grace)) : std::nullopt});
          },
          "group"_a, "topology"_a, "method"_a.none(), "sync_every"_a.none(),
          "average_every"_a.none(), "compression"_a, "outer_lr"_a.none(), "outer_momentum"_a.none(),
          "outer_warmup"_a.none(), "quorum"_a.none(), "limited"_a, "grace"_a.none())
      .def("step", on_run(&Gossip::step), Unlocked())
      .def_prop_ro("last_exchange", on_run(&Gossip::last_exchange))
      .def("fingerprint", on_run(&Gossip::fingerprint));
}

void bind_diloco(nb::module_& module) {
  WrappedDiLoCo::bind(module, "DiLoCo")
      .def(
          "__init__",
          [](WrappedDiLoCo* run, const Group& group, std::int64_t steps,
             std::optional<double> seconds, double outer_lr, double outer_momentum,
             std::optional<std::int64_t> outer_warmup, std::string_view compression, double weight,
             std::optional<bool> offload, std::optional<int> quorum, bool limited,
             std::optional<double> grace, std::int64_t fragments, std::int64_t overlap) {
            const Period period =
                seconds ? Period(std::chrono::duration<double>(*seconds)) : Period(steps);
            new (run) WrappedDiLoCo(group, {period,
                                            outer_lr,
                                            outer_momentum,
                                            outer_warmup,
                                            parse_compression(compression),
                                            weight,
                                            {},
                                            offload,
                                            quorum,
                                            grace_of(limited, grace)});
            run->options().fragments = fragments;
            run->options().overlap = overlap;
          },
          "group"_a, "steps"_a, "seconds"_a.none(), "outer_lr"_a, "outer_momentum"_a,
          "outer_warmup"_a.none(), "compression"_a, "weight"_a, "offload"_a.none(),
          "quorum"_a.none(), "limited"_a, "grace"_a.none(), "fragments"_a, "overlap"_a)
      .def(
          "set_island",
          [](WrappedDiLoCo& run, const Island& island) {
            run.options().island = island;
            run.options().checkpoint.suffix = island.suffix();
          },
          "island"_a)
      .def(
          "set_shard",
          [](WrappedDiLoCo& run, const std::string& name, Shape whole, Shape offset) {
            run.options().shards[name] = {std::move(whole), std::move(offset)};
          },
          "name"_a, "whole"_a, "offset"_a)
      .def("step", on_run(&DiLoCo::step), Unlocked())
      .def("swap_in_shared", on_run(&DiLoCo::swap_in_shared), Unlocked())
      .def("swap_out_shared", on_run(&DiLoCo::swap_out_shared), Unlocked())
      .def("parameters_moved", on_run(&DiLoCo::parameters_moved), Unlocked())
      .def("fingerprint", on_run(&DiLoCo::fingerprint));
}

void prepare(WrappedDataParallel& run, std::vector<std::size_t> sparse, Stream stream,
             const nb::callable& save, const nb::callable& allocate, Callback load,
             std::function<bool()> loss_is_scaled) {
  DataParallelOptions& options = run.options();
  options.sparse = std::move(sparse);
  options.stream = reinterpret_cast<void*>(stream);  // NOLINT(performance-no-int-to-ptr)
  Tracked state = tracked_of(save, allocate, std::move(load));
  options.save = std::move(state.save);
  options.allocate = std::move(state.allocate);
  options.load = std::move(state.load);
  options.loss_is_scaled = std::move(loss_is_scaled);
}

void bind_data_parallel(nb::module_& module) {
  nb::class_<Averaged>(module, "Averaged")
      .def_ro("usable", &Averaged::usable)
      .def_ro("in_place", &Averaged::in_place)
      .def_ro("unused", &Averaged::unused)
      .def_ro("rows", &Averaged::rows)
      .def_ro("shares", &Averaged::shares);

  const auto get = [](WrappedDataParallel& run) -> auto& {
    return static_cast<DataParallel&>(run.get());
  };
  WrappedDataParallel::bind(module, "DataParallel")
      .def(
          "__init__",
          [](WrappedDataParallel* run, const Group& group, std::string_view compression,
             std::optional<std::size_t> bucket_bytes, double weight) {
            new (run) WrappedDataParallel(
                group, {parse_compression(compression), bucket_bytes, {}, weight});
          },
          "group"_a, "compression"_a, "bucket_bytes"_a.none(), "weight"_a)
      .def("prepare", &prepare, "sparse"_a, "stream"_a, "save"_a, "allocate"_a, "load"_a,
           "loss_is_scaled"_a)
      .def(
          "locate_buffers",
          [get](WrappedDataParallel& run, const nb::list& pairs) {
            get(run).locate_buffers(located(pairs));
          },
          "buffers"_a)
      .def(
          "ready",
          [get](WrappedDataParallel& run, std::size_t index, const Array& values,
                const std::optional<Array>& rows, Stream stream, bool used, std::uintptr_t mean) {
            auto* const room = reinterpret_cast<void*>(mean);  // NOLINT(performance-no-int-to-ptr)
            Gradient gradient{view_of(values, stream), {}, used, room};
            if (rows) gradient.rows = view_of(*rows, stream);
            const WithoutGil unlocked;
            get(run).ready(index, std::move(gradient));
          },
          "index"_a, "values"_a.noconvert(), "rows"_a.noconvert().none(), "stream"_a, "used"_a,
          "mean"_a)
      .def(
          "average",
          [get](WrappedDataParallel& run, const std::string& settings,
                const nb::callable& allocate) {
            const WithoutGil unlocked;
            return get(run).average(settings, allocator(allocate));
          },
          "settings"_a, "allocate"_a)
      .def("step", on_run(&DataParallel::step), Unlocked())
      .def("fingerprint", on_run(&DataParallel::fingerprint), Unlocked());
}

}  // namespace

void bind_runs(nb::module_& module) {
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
      .def_ro("bytes_sent", &Round::bytes_sent)
      .def_ro("generation", &Round::generation)
      .def_ro("scores", &Round::scores);

  nb::class_<AnyRun>(module, "Run")
      .def("finish", on_run(&Run::finish), Unlocked())
      .def("abandon", on_run(&Run::abandon), Unlocked())
      .def("next_step", on_run(&Run::next_step), "total"_a, Unlocked())
      .def("stop", on_run(&Run::stop))
      .def("log", on_run(&Run::log), "key"_a, "value"_a)
      .def_prop_ro("finished", on_run(&Run::finished))
      .def_prop_ro("slots", on_run(&Run::slots))
      .def_prop_ro("id", on_run(&Run::id))
      .def_prop_ro("is_leader", on_run(&Run::is_leader))
      .def_prop_ro("step_count", on_run(&Run::step_count))
      .def_prop_ro("last_round", on_run(&Run::last_round));

  bind_diloco(module);
  bind_gossip(module);
  bind_data_parallel(module);
}

}  // namespace libatoll::python
