#include "training/member.h"

#include <fmt/format.h>

#include <cmath>

#include "base/log.h"
#include "base/scope.h"

namespace libatoll::training {
namespace {

using namespace coordinator;

constexpr std::int64_t kMostIdlePasses = 1024;
constexpr int kMostEmptyRounds = 3;
constexpr std::size_t kMostMetrics = 10'000;
constexpr std::size_t kLongestKey = 256;

}  // namespace

void require(bool valid, std::string_view rule, double value) {
  if (!valid) throw std::invalid_argument(fmt::format("{}, and it is {}", rule, value));
}

Member::Member(Group group, double weight, CheckpointOptions checkpoint)
    : group_(std::move(group)),
      session_(group_.session()),
      saver_(session_, std::move(checkpoint)),
      weight_(weight) {
  require(weight >= 0 && std::isfinite(weight), "weight must be at least 0 and finite", weight);
  group_.require_whole("train");
  if (session_.in_run) {
    throw Error(
        "this peer is in a run already. To train several models together, give one run a "
        "model that holds them all, and a list of their optimizers");
  }
}

void Member::require_member() const {
  if (state_ == State::too_late)
    throw Error("cannot train: the run had finished before this peer came");
  if (state_ == State::left) throw Error("cannot train: this peer has left the run");
  require_own_turn("take a step");
}

void Member::require_own_turn(std::string_view what) const {
  if (in_callback_ || group_.in_atomic()) {
    throw Error(
        fmt::format("cannot {} inside {}", what, in_callback_ ? "on_round" : "an atomic block"));
  }
}

void Member::note_step() {
  if (!looping_) ++cursor_;
  idle_passes_ = 0;
  stepped_ = true;
}

void Member::heed_termination() {
  if (has_loop_ || !termination_ || !Termination::requested()) return;
  finish();
  Termination::conclude();
}

void Member::stand_down() {
  state_ = State::left;
  session_.in_run = false;
  termination_.reset();
}

void Member::abandon() {
  if (state_ == State::member || state_ == State::joining) {
    stand_down();
    leader_ = false;
    if (!session_.options().forked()) session_.withdraw(index_);
  }
}

std::optional<std::int64_t> Member::next_step(std::int64_t total) {
  require(total >= 0, "the number of steps must be at least 0", static_cast<double>(total));
  has_loop_ = true;
  saver_.end_pass();
  finished_ = state_ == State::too_late || cursor_ >= total;
  looping_ = !finished_ && !stopping() && state_ == State::member;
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

void Member::log(const std::string& key, double value) {
  const std::lock_guard lock(mutex_);
  if (key.size() > kLongestKey || (metrics_.size() == kMostMetrics && !metrics_.contains(key))) {
    throw std::invalid_argument(
        fmt::format("a round takes at most {} metrics, with names of at most {} bytes",
                    kMostMetrics, kLongestKey));
  }
  if (std::isfinite(value)) metrics_[key].add(value);
}

Report Member::report(bool leaving) {
  Report report{.run = index_, .cursor = cursor_, .weight = weight_, .leaving = leaving};
  report.stopped = stopping() && !finished_;
  report.island = session_.crossing != nullptr;
  report.passed = session_.runs_passed;
  report.patience = net::seconds(session_.options().patience);
  if (state_ == State::joining) return report;
  const std::lock_guard lock(mutex_);
  for (const auto& [key, mean] : std::exchange(metrics_, {})) report.metrics[key] = mean.value;
  return report;
}

Member::Result Member::agree(Report report) {
  return saving_on_error([&] { return insist(report); });
}

Member::Result Member::insist(Report& report) {
  // A process that is about to be killed cannot wait long for a coordinator.
  const std::function<void()> check = [this, heard = session_.env().now()]() mutable {
    const net::Duration now = session_.env().now();
    if (!Termination::requested() || session_.has_coordinator()) heard = now;
    if (net::seconds(now - heard) > session_.self().silence)
      throw Timeout("this peer got SIGTERM, and cannot reach the coordinator to leave the run");
  };
  Session::Bounds bounds = session_.bounds;
  bounds.check = &check;
  const ScopedValue bounded(session_.bounds, bounds);
  return persist(report);
}

Member::Result Member::saving_on_error(const std::function<Result()>& agreement) {
  try {
    return agreement();
  } catch (const Error&) {
    try {
      if (state_ == State::member) save(true);
    } catch (const std::exception& error) {
      log::warning("{}", error.what());
    }
    throw;
  }
}

Member::Result Member::persist(Report& report) {
  Result result;
  report.heard = heard_;
  for (Occasion occasion = Occasion::first;; occasion = std::max(occasion, Occasion::again)) {
    try {
      session_.await_links();
      report.voted = voted_;
      restate(report, occasion);
      session_.enter(Purpose::train, report);
      if (decide(result)) return result;
    } catch (const Removed&) {
      rejoin();
      occasion = Occasion::rejoined;
    }
  }
}

// Says whether the request ended in a commit. A peer that has voted keeps its inputs and its result
// until a coordinator has decided.
bool Member::decide(Result& result) {
  while (true) {
    Session::Decision decision = session_.await_decision();
    if (auto* commit = std::get_if<Commit>(&decision)) {
      result.commit = std::move(*commit);
      return true;
    }
    if (const auto* dismissal = std::get_if<Dismissal>(&decision)) {
      if (dismissal->failure != Failure::again) Session::raise(*dismissal);
      return false;
    }
    voted_ = 0;
    if (const auto* behind = std::get_if<Behind>(&decision)) {
      catch_up(*behind);
      return false;
    }

    const Begin& begin = std::get<Begin>(decision);
    Wire wire(session_, begin);
    try {
      auto [outcome, reason, screening, own_update_bad] = attempt(wire, begin);
      result.own_update_bad |= own_update_bad || outcome == Outcome::rejected;
      if (outcome == Outcome::ok) voted_ = begin.epoch;
      session_.vote(begin.epoch, outcome, std::move(reason), std::move(screening));
    } catch (const DeviceLinks::Failed& failure) {
      session_.vote(begin.epoch, Outcome::retry);
      log::warning("{}", failure.what());
    } catch (const Wire::Superseded&) {
      log::debug("attempt {} at round {} was called off", begin.epoch, begin.number);
    }
    result.bytes_sent += wire.bytes_sent();
  }
}

bool Member::accept(const Commit& commit) {
  const bool joining = state_ == State::joining;
  if (joining) cursor_ = commit.record.cursor;
  index_ = commit.run;
  record_ = commit.record;
  heard_ = commit.epoch;
  if (commit.released) session_.runs_passed = commit.run + 1;
  if (joining) {
    const std::lock_guard lock(mutex_);
    id_ = commit.id;
  }
  if (commit.epoch == 0 && joining) {
    state_ = State::too_late;
    finished_ = true;
    log::warning(
        "the run finished at step {} before this peer came, so it takes no steps and keeps {}. To "
        "train again, start a coordinator in a new folder",
        record_.step,
        holds_.run.empty() ? "its own model"
                           : fmt::format("its checkpoint's model, of step {}", holds_.step));
    return false;
  }
  holds_ = {commit.id, commit.generation, record_.number, record_.step, record_.cursor};
  state_ = State::member;
  session_.in_run = true;
  if (joining) termination_.emplace();
  if (commit.released) stand_down();
  leader_ = commit.leader == session_.self().id;
  for (const auto& [name, reason] : record_.rejected) {
    if (leader_ || name == session_.self().name) {
      // A low score is a defense's daily work, and a late guest is no news to the owners.
      const bool is_news = !record_.scores.contains(name) &&
                           (name == session_.self().name || !record_.late.contains(name));
      log::write(is_news ? log::Level::warning : log::Level::info,
                 fmt::format("round {} left out {}: {}", record_.number, name, reason));
    }
  }
  return true;
}

void Member::record(const Result& result, double seconds) {
  if (!result.commit.counted) return;
  {
    const std::lock_guard lock(mutex_);
    last_round_ = Round{record_.number,    record_.step,      record_.contributors,
                        record_.rejected,  record_.metrics,   result.seconds + seconds,
                        result.bytes_sent, holds_.generation, record_.scores};
  }
  empty_rounds_ = record_.contributors.empty() ? empty_rounds_ + 1 : 0;
  if (empty_rounds_ == 0) return;
  const std::string why = record_.rejected.empty()
                              ? "every owner's weight is zero"
                              : fmt::format("{}: {}", record_.rejected.begin()->first,
                                            record_.rejected.begin()->second);
  if (empty_rounds_ >= kMostEmptyRounds) {
    throw Error(log::printable(
        fmt::format("{} rounds in a row had no usable update ({})", empty_rounds_, why)));
  }
  log::warning("round {} had no usable update ({}), so the model stays as it was", record_.number,
               why);
}

}  // namespace libatoll::training
