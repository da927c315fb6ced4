#include "training/sharer.h"

#include <fmt/format.h>

#include <cmath>

#include "base/log.h"

namespace libatoll::training {

using namespace coordinator;

void check_outer_step(double lr, double momentum, std::optional<std::int64_t> warmup) {
  require(lr > 0 && std::isfinite(static_cast<float>(lr)), "outer_lr must be positive and finite",
          lr);
  require(momentum >= 0 && static_cast<float>(momentum) < 1,
          "outer_momentum must be at least 0 and below 1", momentum);
  require(warmup.value_or(0) >= 0, "outer_warmup must be at least 0",
          static_cast<double>(warmup.value_or(0)));
}

void check_pace(std::optional<int> quorum, const Grace& grace) {
  require(quorum.value_or(1) >= 1, "quorum must be at least 1", quorum.value_or(1));
  const double seconds = grace.seconds().value_or(0);
  require(seconds >= 0 && seconds <= 1e9, "grace must be at least 0 seconds and finite", seconds);
  if (quorum && !grace.limited())
    throw std::invalid_argument("quorum has no effect on rounds that wait for every peer");
}

void describe_pace(Spec& spec, std::optional<int> quorum, const Grace& grace) {
  const std::string time = grace.seconds() ? fmt::format("{:g} s", *grace.seconds()) : "auto";
  spec.emplace_back("quorum", quorum ? fmt::to_string(*quorum) : "half");
  spec.emplace_back("grace", grace.limited() ? time : "none");
}

void Sharer::share(Model model, const DiLoCoOptions& options) {
  const Session::Turn turn(session_);
  model_.emplace(std::move(model), options, session_);
  holds_ = saver_.load(*model_).value_or(Standing{});
}

void Sharer::finish() {
  while (state_ == State::member) round(true);
  save(true);
  model_.reset();
}

coordinator::Pace Sharer::pace(const Grace& grace, std::optional<int> quorum) {
  if (steps_ > 0) {
    step_seconds_ =
        net::seconds(session_.env().now() - committed_at_) / static_cast<double>(steps_);
  }
  return {grace.limited(), quorum.value_or(0), grace.seconds(), step_seconds_};
}

void Sharer::report_work(Report& report) {
  if (report.leaving || saver_.due()) model_->verify();
  report.changed_buffers = model_->collect();
  report.has_work = steps_ > 0 || !report.changed_buffers.empty() || model_->parameters_moved();
  report.steps = brought_ = steps_;
  entered_at_ = session_.env().now();
}

void Sharer::restate(Report& report, Occasion occasion) {
  if (state_ == State::joining || occasion != Occasion::first || session_.called_in())
    report.spec = spec();
  report.usable = model_->usable();
  // A state that is partly another's must equal nobody's.
  report.fingerprint = model_->spoiled() ? session_.self().id : model_->fingerprint();
  report.holds = model_->spoiled() ? Standing{} : holds_;
}

void Sharer::save(bool last) {
  if (!saver_.has_folder()) return;
  const Session::Turn turn(session_);
  if (model_->verify()) saver_.save(holds_, *model_, last);
}

// A peer that was called in, or that missed a round, goes on from where the others are.
void Sharer::apply(const Result& result, const Standing& from, bool leaving, net::Duration start) {
  const Commit& commit = result.commit;
  const bool missed = from.round + (commit.counted ? 1 : 0) != record_.number;
  if (missed && steps_ > 0) {
    log::warning("{} missed round {}, so {}", session_.self().name, from.round + 1,
                 fate_of_steps());
  }
  deliver(commit, missed || !commit.counted || commit.released || result.own_update_bad);
  // Steps that overlapped the round count toward the next, unless the peer skips past them.
  const std::int64_t overlapped = steps_ - std::exchange(brought_, 0);
  steps_ = missed ? 0 : std::clamp<std::int64_t>(from.step + steps_ - record_.step, 0, overlapped);
  if (!leaving && (missed || is_short())) cursor_ = std::max(cursor_, record_.cursor);
  fingerprint_ = model_->fingerprint();
  committed_at_ = session_.env().now();
  if (steps_ > 0) committed_at_ -= (start - entered_at_) / overlapped * steps_;
  committed(commit);
  if (result.own_update_bad) model_->repair();
}

void Sharer::round(bool leaving) {
  conclude(leaving, [&] { return agree(standing(leaving)); });
}

void Sharer::conclude(bool leaving, const std::function<Result()>& agreement) {
  const Session::Floor floor(session_);
  const net::Duration start = session_.env().now();
  Result result;
  try {
    const Session::Turn turn(session_);
    const Standing from = holds_;
    const bool joining = state_ == State::joining;
    result = agreement();
    if (!accept(result.commit)) {
      if (!holds_.run.empty() && !model_->spoiled()) model_->commit(false);
      return model_.reset();
    }
    apply(result, from, leaving, start);
    if (joining) saver_.restore_own(holds_, &*model_);
    record(result, net::seconds(session_.env().now() - start));
  } catch (...) {
    abandon();
    throw;
  }

  if (!result.commit.counted) return;
  announce();
  if (!leaving && state_ == State::member && wants_checkpoint()) save(false);
}

}  // namespace libatoll::training
