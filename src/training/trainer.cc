#include "training/trainer.h"

#include <fmt/format.h>

#include <cmath>

#include "base/log.h"
#include "base/scope.h"

namespace libatoll {
namespace {

using namespace coordinator;

constexpr std::int64_t kWarmupSteps = 300;
constexpr std::int64_t kMostIdlePasses = 1024;
constexpr int kMostEmptyRounds = 3;
constexpr std::size_t kMostMetrics = 10'000;
constexpr std::size_t kLongestKey = 256;

void require(bool valid, std::string_view rule, double value) {
  if (!valid) throw std::invalid_argument(fmt::format("{}, and it is {}", rule, value));
}

DiLoCoOptions checked(DiLoCoOptions o) {
  require(o.sync_every >= 1, "sync_every must be at least 1", static_cast<double>(o.sync_every));
  require(o.outer_lr > 0 && std::isfinite(static_cast<float>(o.outer_lr)),
          "outer_lr must be positive and finite", o.outer_lr);
  require(o.outer_momentum >= 0 && static_cast<float>(o.outer_momentum) < 1,
          "outer_momentum must be at least 0 and below 1", o.outer_momentum);
  require(o.outer_warmup.value_or(0) >= 0, "outer_warmup must be at least 0",
          static_cast<double>(o.outer_warmup.value_or(0)));
  require(o.weight >= 0 && std::isfinite(o.weight), "weight must be at least 0 and finite",
          o.weight);
  return o;
}

}  // namespace

DiLoCo::Trainer::Trainer(DiLoCo& run, Group group, Model model, DiLoCoOptions options)
    : run_(run),
      group_(std::move(group)),
      session_(group_.session()),
      options_(checked(std::move(options))),
      warmup_(options_.outer_warmup.value_or((kWarmupSteps - 1) / options_.sync_every + 1)) {
  group_.require_whole("train");
  const Session::Turn turn(session_);
  model_.emplace(std::move(model), options_, session_);
}

Spec DiLoCo::Trainer::spec() const {
  Spec spec{{"sync_every", fmt::to_string(options_.sync_every)},
            {"outer_lr", fmt::to_string(options_.outer_lr)},
            {"outer_momentum", fmt::to_string(options_.outer_momentum)},
            {"outer_warmup", fmt::to_string(warmup_)},
            {"compression", std::string(to_string(options_.compression))}};
  model_->describe(spec);
  return spec;
}

void DiLoCo::Trainer::require_own_turn(std::string_view what) const {
  const char* place = swapped_             ? "shared()"
                      : in_callback_       ? "on_round"
                      : group_.in_atomic() ? "an atomic block"
                                           : nullptr;
  if (place != nullptr) throw Error(fmt::format("cannot {} inside {}", what, place));
}

void DiLoCo::Trainer::join() {
  require_own_turn("join a run");
  round(false);
}

void DiLoCo::Trainer::step() {
  if (state_ == State::too_late)
    throw Error("cannot train: the run had finished before this peer came");
  if (state_ == State::left) throw Error("cannot train: this peer has left the run");
  require_own_turn("take a step");
  if (!looping_) ++cursor_;
  idle_passes_ = 0;
  stepped_ = true;
  if (++steps_ == options_.sync_every) round(false);
}

void DiLoCo::Trainer::finish() {
  if (state_ != State::member) return;
  require_own_turn("leave the run");
  while (state_ == State::member) round(true);
  model_.reset();
}

void DiLoCo::Trainer::abandon() {
  if (state_ == State::member || state_ == State::joining) {
    state_ = State::left;
    leader_ = false;
    if (!session_.options().forked()) session_.withdraw(index_);
  }
}

std::optional<std::int64_t> DiLoCo::Trainer::next_step(std::int64_t total) {
  require(total >= 0, "the number of steps must be at least 0", static_cast<double>(total));
  has_loop_ = true;
  finished_ = state_ == State::too_late || cursor_ >= total;
  looping_ = !finished_ && !stopped_ && state_ == State::member;
  // Gradient accumulation makes passes with no step too, but not so many.
  if (looping_ ? ++idle_passes_ == kMostIdlePasses : idle_passes_ > 1 && !stepped_) {
    log::warning(
        "the loop has made {} passes with no step of the optimizer that Atoll was given, "
        "so the peers are not syncing",
        idle_passes_);
  }
  if (!looping_) return std::nullopt;
  return cursor_++;
}

void DiLoCo::Trainer::log(const std::string& key, double value) {
  const std::lock_guard lock(mutex_);
  if (key.size() > kLongestKey || (metrics_.size() == kMostMetrics && !metrics_.contains(key))) {
    throw std::invalid_argument(
        fmt::format("a round takes at most {} metrics, with names of at most {} bytes",
                    kMostMetrics, kLongestKey));
  }
  if (!std::isfinite(value)) return;
  Mean& mean = metrics_[key];
  const auto count = static_cast<double>(++mean.count);
  mean.value += value / count - mean.value / count;
}

void DiLoCo::Trainer::swap_shared(bool in) {
  if (swapped_ == in)
    throw Error(in ? "shared() cannot be nested" : "the shared model is not swapped in");
  const Session::Turn turn(session_);
  // Once the peer has left in good order, its tensors are the shared model.
  if (model_) in ? model_->swap_in() : model_->swap_out();
  swapped_ = in;
}

Report DiLoCo::Trainer::report(bool leaving) {
  Report report{
      .run = index_, .fingerprint = model_->fingerprint(), .on_device = model_->wants_nccl()};
  if (state_ == State::joining) {
    report.spec = spec();
    report.usable = model_->usable();
    return report;
  }
  model_->locate();
  report.changed_buffers = model_->collect();
  report.has_work = steps_ > 0 || !report.changed_buffers.empty() || model_->parameters_moved();
  report.full = steps_ == options_.sync_every;
  report.steps = steps_;
  report.cursor = cursor_;
  report.weight = options_.weight;
  report.leaving = leaving;
  const bool first_try = leaving && !std::exchange(left_once_, true);
  report.unsure = first_try && !has_loop_;
  report.patient = first_try || finished_;
  report.stopped = stopped_ && !finished_;
  const std::lock_guard lock(mutex_);
  for (const auto& [key, mean] : std::exchange(metrics_, {})) report.metrics[key] = mean.value;
  return report;
}

// A peer that has voted keeps its inputs and its result until the coordinator decides.
DiLoCo::Trainer::Result DiLoCo::Trainer::agree(Report report) {
  Result result;
  session_.enter(Purpose::train, std::move(report));
  while (true) {
    Session::Decision decision = session_.await_decision();
    if (const auto* dismissal = std::get_if<Dismissal>(&decision)) Session::raise(*dismissal);
    if (auto* commit = std::get_if<Commit>(&decision)) {
      result.commit = std::move(*commit);
      return result;
    }

    const Begin& begin = std::get<Begin>(decision);
    // Momentum sized for a whole round would carry a short one too far.
    const kernels::OuterStep step{.plain = !begin.full || begin.number <= warmup_,
                                  .lr = static_cast<float>(options_.outer_lr),
                                  .momentum = static_cast<float>(options_.outer_momentum),
                                  .look_ahead = true};
    Wire wire(session_, begin);
    try {
      auto [outcome, reason] = model_->attempt(wire, begin, step);
      result.own_update_bad |= outcome == Outcome::rejected;
      session_.vote(begin.epoch, outcome, std::move(reason));
    } catch (const DeviceLinks::Failed& failure) {
      session_.vote(begin.epoch, Outcome::retry);
      log::warning("rounds go through host memory from now on: {}", failure.what());
    } catch (const Wire::Superseded&) {
      log::debug("attempt {} at round {} was called off", begin.epoch, begin.number);
    }
    result.bytes_sent += wire.bytes_sent();
  }
}

void DiLoCo::Trainer::round(bool leaving) {
  const Session::Floor floor(session_);
  const net::Duration start = session_.env().now();
  Result result;
  try {
    const Session::Turn turn(session_);
    result = agree(report(leaving));
    conclude(result, net::seconds(session_.env().now() - start));
  } catch (...) {
    abandon();
    throw;
  }

  if (!result.commit.counted || !options_.on_round) return;
  const ScopedValue calling(in_callback_, true);
  options_.on_round(run_);
}

void DiLoCo::Trainer::conclude(const Result& result, double seconds) {
  const Commit& commit = result.commit;
  if (state_ == State::joining) cursor_ = commit.record.cursor;
  index_ = commit.run;
  record_ = commit.record;
  if (commit.epoch == 0) {
    state_ = State::too_late;
    finished_ = true;
    model_.reset();
    log::warning(
        "the run finished at step {} before this peer came, so it takes no steps and keeps "
        "its own model. To train again, start a coordinator in a new folder",
        record_.step);
    return;
  }

  const net::Duration start = session_.env().now();
  state_ = commit.released ? State::left : State::member;
  leader_ = commit.leader == session_.self().id;
  steps_ = 0;
  model_->commit();
  fingerprint_ = model_->fingerprint();
  if (result.own_update_bad) model_->repair();
  for (const auto& [name, reason] : record_.rejected) {
    if (leader_ || name == session_.self().name) {
      log::warning("round {} left out {}: {}", record_.number, name, reason);
    }
  }
  if (!commit.counted) return;

  seconds += net::seconds(session_.env().now() - start);
  {
    const std::lock_guard lock(mutex_);
    last_round_ = Round{record_.number,  record_.step, record_.contributors, record_.rejected,
                        record_.metrics, seconds,      result.bytes_sent};
  }
  empty_rounds_ = record_.contributors.empty() ? empty_rounds_ + 1 : 0;
  if (empty_rounds_ == 0) return;
  const std::string why = record_.rejected.empty()
                              ? "every peer's weight is zero"
                              : fmt::format("{}: {}", record_.rejected.begin()->first,
                                            record_.rejected.begin()->second);
  if (empty_rounds_ >= kMostEmptyRounds) {
    throw Error(log::printable(
        fmt::format("{} rounds in a row had no usable update ({})", empty_rounds_, why)));
  }
  log::warning("round {} had no usable update ({}), so the model stays as it was", record_.number,
               why);
}

}  // namespace libatoll
