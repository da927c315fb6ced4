#include "atoll/diloco.h"

#include <fmt/format.h>

#include "base/log.h"
#include "base/scope.h"
#include "islands/make_rank.h"
#include "robust/zeno.h"
#include "training/donor.h"
#include "training/flight.h"
#include "training/follower.h"
#include "training/host.h"
#include "training/sharer.h"
#include "training/stepper.h"
#include "training/visit.h"

namespace libatoll {
namespace {

using namespace coordinator;
using training::Ballot;
using training::Flight;

constexpr double kLeastGuestGrace = 1;
constexpr double kStepsToAttend = 3;

struct Terminated {};

DiLoCoOptions checked(DiLoCoOptions o) {
  training::check_outer_step(o.outer_lr, o.outer_momentum, o.outer_warmup);
  training::check_pace(o.quorum, o.grace);
  return o;
}

}  // namespace

/// Counts a peer's steps, and starts and ends its rounds.
class DiLoCo::Trainer final : public training::Sharer, public training::Stepper {
 public:
  Trainer(DiLoCo* run, Group group, Model model, DiLoCoOptions options)
      : Sharer(std::move(group), options.weight, options.checkpoint),
        run_(run),
        options_(checked(std::move(options))),
        schedule_(options_) {
    if (session_.is_guest()) {
      take_settings(visit_.emplace(session_).spec());
    } else {
      training::Defense::check(options_.defense, options_.compression);
      defense_ =
          training::Defense::of(options_.defense, options_.weight, robust::zeno::kDefaultRate);
    }
    share(std::move(model), options_);
  }

  void join() override {
    if (visit_) check_fit();
    round(false);
  }

  std::uint64_t fingerprint() const override { return Sharer::fingerprint(); }

  void step() override {
    require_member();
    note_step();
    ++steps_;
    if (flight_) watch_flight();
    if (!flight_ && state_ == State::member) {
      if (progress() < 1 && !is_called_in()) {
        serve_guests();
      } else if (options_.overlap > 0 && !session_.is_out()) {
        take_off();
      } else {
        round(false);
      }
    }
    heed_termination();
  }

  void finish() override {
    if (flight_) {
      flight_->oblige(false);
      touch_down();
    }
    Sharer::finish();
  }

  // The work reads flight_, so that must not change until the work has ended.
  void abandon() override {
    if (flight_) flight_->cancel();
    flight_.reset();
    Member::abandon();
    donor_.reset();
    host_.reset();
  }

  void swap_shared(bool in) override {
    if (swapped_ == in)
      throw Error(in ? "shared() cannot be nested" : "the shared model is not swapped in");
    if (flight_) flight_->oblige(false);
    const Session::Turn turn(session_);
    await_flight();
    // Once the peer has left in good order, its tensors are the shared model.
    if (model_) in ? model_->swap_in() : model_->swap_out();
    swapped_ = in;
  }

  bool is_aloft() const override { return flight_ && flight_->is_aloft(); }

  void await_flight() override {
    const Session::Turn turn(session_);
    if (flight_) abandoning_on_error([this] { complete_flight(); });
  }

  bool parameters_moved() override {
    const Session::Turn turn(session_);
    if (!model_ || swapped_) return false;
    model_->locate();
    return model_->parameters_moved();
  }

 private:
  void require_own_turn(std::string_view what) const override {
    if (swapped_) throw Error(fmt::format("cannot {} inside shared()", what));
    Member::require_own_turn(what);
  }

  Spec spec() const override {
    Spec spec{{"the strategy", "DiLoCo"}};
    schedule_.describe(spec);
    spec.insert(spec.end(), {{"outer_lr", fmt::to_string(options_.outer_lr)},
                             {"outer_momentum", fmt::to_string(options_.outer_momentum)},
                             {"compression", std::string(to_string(options_.compression))},
                             {"defense", training::Defense::describe(options_.defense)}});
    training::describe_pace(spec, options_.quorum, options_.grace);
    model_->describe(spec);
    return spec;
  }

  // A guest waits for each of its rounds.
  void take_settings(const Spec& run) {
    options_.overlap = 0;
    if (run.empty()) return;
    training::Schedule::read(run, options_);
    schedule_ = training::Schedule(options_);
    options_.outer_lr = training::number_of(run, "outer_lr");
    options_.outer_momentum = training::number_of(run, "outer_momentum");
    options_.compression = parse_compression(training::setting_of(run, "compression"));
  }

  void check_fit() const {
    Spec own;
    model_->describe(own);
    Spec theirs = visit_->spec();
    if (theirs.empty()) return;
    const Commit& run = visit_->heard();
    if (!holds_.run.empty() && (holds_.run != run.id || holds_.round > run.record.number)) {
      throw Refused(log::printable(fmt::format(
          "this guest's checkpoint is of round {} of run {}, and this is round {} of run {}. To "
          "join, give it another folder",
          holds_.round, holds_.run, run.record.number, run.id)));
    }
    theirs.erase(theirs.begin(), theirs.begin() + std::ssize(spec()) - std::ssize(own));
    if (const auto why = difference(own, theirs)) {
      throw Mismatch(
          log::printable(fmt::format("{} cannot join the run: {}", session_.self().name, *why)));
    }
  }

  std::int64_t next_round() const { return holds_.round + 1; }
  double round_seconds() const { return schedule_.seconds_to(next_round(), step_seconds_); }
  double progress() const {
    return schedule_.progress(next_round(), steps_,
                              net::seconds(session_.env().now() - decided_at_));
  }
  bool is_called_in() const {
    return visit_ ? session_.is_due(holds_.round) || session_.is_out() : session_.called_in();
  }

  void serve_guests() {
    if (!host_) return;
    const double done = progress();
    const double seconds_left = round_seconds() * (1 - done);
    const bool calls = host_->lead() >= seconds_left && done >= 0.25;
    if (!calls && !host_->wants_frozen()) return;
    const Session::Turn turn(session_);
    if (calls) host_->call_early(seconds_left);
    host_->shelve_frozen();
  }

  template <class Work>
  void abandoning_on_error(Work work) {
    try {
      work();
    } catch (...) {
      abandon();
      throw;
    }
  }

  // Zeno scores before the next step, so that no owner waits for another's loop.
  void take_off() {
    const Session::Floor floor(session_);
    const net::Duration start = session_.env().now();
    abandoning_on_error([this] {
      {
        const Session::Turn turn(session_);
        const auto work = [this, report = standing(false)]() mutable {
          outcome_ = insist(report);
          advance(outcome_.commit);
        };
        const double patience = std::max(session_.self().silence, kStepsToAttend * step_seconds_);
        flight_.emplace(session_, work, net::from_seconds(patience), options_.grace.limited());
        model_->freeze(next_round(), [this](const std::function<void()>& use) {
          flight_->attend([&] {
            const ScopedValue calling(in_callback_, true);
            use();
          });
        });
        flight_->start();
      }
      flight_->oblige(defense_ && defense_->scores());
    });
    stalled_ = session_.env().now() - start;
  }

  // It lands after `overlap` steps however soon it is over, so that a run repeats.
  void watch_flight() {
    flight_->oblige(false);
    const bool is_needed = flight_->is_over() && (flight_->needs_trainer() || is_called_in() ||
                                                  (schedule_.is_timed() && progress() >= 1));
    if (is_needed || steps_ - brought_ >= options_.overlap) touch_down();
  }

  void complete_flight() {
    saving_on_error([this] {
      flight_->complete();
      return outcome_;
    });
  }

  void touch_down() {
    conclude(false, [this] {
      complete_flight();
      model_->locate();
      outcome_.seconds = net::seconds(stalled_);
      return outcome_;
    });
  }

  void rejoin() override {
    if (flight_ && flight_->is_aloft()) throw Flight::Grounded{};
    Member::rejoin();
  }

  // Guests get less time than owners do, since any of them could take it in every round.
  training::Host::Timing guests_timing() const {
    const double round = round_seconds();
    if (!options_.grace.limited()) return {round, std::max(session_.self().silence, round)};
    const double usual = std::max(kLeastGuestGrace, round / 4);
    return {round, std::min(usual, options_.grace.seconds().value_or(usual))};
  }

  Result persist_as_owner(Report& report) {
    try {
      return Member::persist(report);
    } catch (...) {
      model_->put_back();
      throw;
    }
  }

  // A plain loop cannot be ended with the run, so its steps after that are only dropped.
  Result persist(Report& report) override {
    if (!visit_) return persist_as_owner(report);
    Result result;
    try {
      // After SIGTERM it waits for nothing but the rest of a state that it has half of.
      const std::function<void()> check = [this, since = session_.env().now()]() mutable {
        const net::Duration now = session_.env().now();
        if (!training::Termination::requested()) since = now;
        if (!training::Termination::requested() || state_ != State::member) return;
        if (!model_->spoiled()) throw Terminated{};
        if (net::seconds(now - since) > session_.self().silence)
          throw Timeout("this guest got SIGTERM before it had caught up with the run");
      };
      const ScopedValue bounded(session_.bounds, {.check = &check});
      result.commit = visit_->attend(*model_, holds_, report.has_work, outer_step(false),
                                     result.own_update_bad);
    } catch (const Terminated&) {
      result.commit = visit_->reached();
    }
    Commit& commit = result.commit;
    commit.counted = state_ == State::member && commit.record.number != record_.number;
    if (!commit.counted) commit.record.rejected.clear();
    commit.released = (report.leaving && !(report.draining && commit.counted)) ||
                      commit.epoch == 0 || (commit.released && has_loop_);
    if (commit.released) session_.withdraw(commit.run);
    result.bytes_sent = visit_->take_bytes_sent();
    return result;
  }

  Report standing(bool leaving) override {
    const bool joining = state_ == State::joining;
    if (!joining) model_->locate();  // This may log.
    Report report = Member::report(leaving);
    // NCCL would run on the stream that the caller trains on.
    report.on_device = !defense_ && options_.overlap == 0 && model_->wants_nccl();
    if (defense_) report.guest_room = defense_->guests_beside(session_.view().members.size());
    report.pace = pace(options_.grace, options_.quorum);
    report.pace.round_seconds = round_seconds();
    report.pace.overlaps = options_.overlap > 0;
    if (joining) return report;
    report.urgent = leaving && report.stopped &&
                    (options_.grace.limited() || training::Termination::requested());
    if (options_.transform && (steps_ > 0 || model_->parameters_moved()))
      model_->transform(options_.transform, next_round());
    report_work(report);
    report.full = is_full_ = steps_ > 0 && progress() >= 1;
    report.ripe = full_rounds_ + 1 >= options_.fragments;
    if (steps_ > 0 || owed_ == 0) owed_ = report.has_work ? options_.fragments : 0;
    report.draining = leaving && report.has_work && owed_ > 1;
    // The rounds that hand in the last fragments have no steps, and so no metrics, of their own.
    if (options_.fragments > 1 && leaving && report.metrics.empty()) report.metrics = last_metrics_;
    last_metrics_ = report.metrics;
    const bool first_try = leaving && !report.draining && !std::exchange(left_once_, true);
    report.unsure = first_try && !has_loop_;
    report.patient = first_try || finished_;
    return report;
  }

  void restate(Report& report, Occasion occasion) override {
    if (flight_ && flight_->is_aloft() && flight_->was_away()) throw Flight::Grounded{};
    Sharer::restate(report, occasion);
    report.follows = session_.engine() != nullptr && session_.engine()->name() == "stream" &&
                     (!follower_ || !follower_->gave_up()) &&
                     model_->replica().state_bytes() > training::Follower::kSmallState;
    report.caught_up = follower_ ? follower_->complete_at() : -1;
  }

  kernels::OuterStep outer_step(bool plain) const {
    return {.plain = plain,
            .lr = static_cast<float>(options_.outer_lr),
            .momentum = static_cast<float>(options_.outer_momentum),
            .look_ahead = true};
  }

  Ballot attempt(Wire& wire, const Begin& begin) override {
    if (std::ranges::count(begin.fetchers, session_.self().id) > 0) {
      follower_.reset();
      replaced_ = true;
    }
    was_full_ = begin.full;
    try {
      if (flight_) return exchange(wire, begin);
    } catch (const Flight::Away&) {
      return {Outcome::away, "its loop did not come to a step while the round needed its model"};
    }
    const ScopedValue calling(in_callback_, true);
    return exchange(wire, begin);
  }

  // Momentum sized for a whole round would carry a short one too far.
  Ballot exchange(Wire& wire, const Begin& begin) {
    const kernels::OuterStep step =
        outer_step(!begin.full || !begin.ripe || schedule_.warms_up(begin));
    if (!defense_) return model_->attempt(wire, begin, step, nullptr);
    const auto add_guests = [&](training::Offers& offers) {
      if (host_) host_->collect(wire, guests_timing(), offers);
    };
    const training::SharedModel::Guard guard{*defense_, add_guests, true};
    return model_->attempt(wire, begin, step, &guard);
  }

  void catch_up(const Behind& behind) override {
    model_->put_back();
    if (!follower_) {
      const bool of_use = !holds_.run.empty() && !model_->spoiled();
      follower_.emplace(session_, *model_, outer_step(false),
                        of_use && holds_.generation == behind.generation ? holds_.round : -1);
    }
    follower_->catch_up(behind);
  }

  bool is_short() const override { return !is_full_ || schedule_.is_timed(); }

  std::string fate_of_steps() const override {
    return fmt::format("its {} steps for that round are dropped", steps_);
  }

  // From here on, followers and guests get the new state.
  void advance(const Commit& commit) {
    if (commit.counted) model_->settle_feedback(commit.record);
    model_->advance(commit.counted);
    served_round_ = commit.record.number;
    decided_at_ = session_.env().now();
  }

  void deliver(const Commit& commit, bool afresh) override {
    using kernels::Landing;
    afresh |= std::exchange(replaced_, false);
    if (!flight_) advance(commit);
    flight_.reset();
    if (visit_ && !afresh) model_->select(record_.number);
    const bool blends = !afresh && steps_ > brought_;
    model_->land(afresh ? Landing::whole : blends ? Landing::blend : Landing::fragment);
    owed_ = afresh ? 0 : blends ? options_.fragments : std::max<std::int64_t>(owed_ - 1, 0);
    full_rounds_ = afresh || !was_full_ ? 0 : full_rounds_ + 1;
  }

  void committed(const Commit& commit) override {
    follower_.reset();
    if (host_ && commit.counted) host_->note(record_);
    if (state_ != State::member) {
      if (host_) host_->see_off();
      donor_.reset();
      host_.reset();
    } else if (!donor_ && !visit_) {
      if (defense_) host_.emplace(session_, *model_, served_round_, options_.grace.limited());
      donor_.emplace(session_, *model_, served_round_, host_ ? &*host_ : nullptr);
    }
  }

  void announce() override {
    const ScopedValue calling(in_callback_, true);
    if (options_.on_round) options_.on_round(*run_);
  }

  DiLoCo* run_;
  DiLoCoOptions options_;
  training::Schedule schedule_;
  std::optional<training::Defense> defense_;
  std::optional<training::Host> host_;          // While it is a member of a defended run.
  std::optional<training::Visit> visit_;        // A guest's.
  std::optional<training::Donor> donor_;        // While it is a member.
  std::optional<training::Follower> follower_;  // While it catches up.
  std::map<std::string, double> last_metrics_;
  bool left_once_ = false;
  bool swapped_ = false;

  std::int64_t served_round_ = 0;  // Of the shared model, which may be ahead of the tensors.
  net::Duration decided_at_{};
  bool is_full_ = false;          // This peer's part in its last round.
  bool was_full_ = false;         // Anybody's.
  bool replaced_ = true;          // The tensors have not been through the state that it holds.
  std::int64_t full_rounds_ = 0;  // In a row.
  std::int64_t owed_ = 0;         // So many of the next rounds have fragments that hold its work.

  Result outcome_;                // The flight's.
  net::Duration stalled_{};       // By its start.
  std::optional<Flight> flight_;  // Last, since it uses the rest.
};

std::unique_ptr<training::Member> DiLoCo::make(DiLoCo* run, Group group, Model model,
                                               DiLoCoOptions options) {
  const auto make_peer = [run, group](Model whole, DiLoCoOptions own) {
    return std::make_unique<Trainer>(run, group, std::move(whole), std::move(own));
  };
  if (options.island)
    return islands::make_rank(run, std::move(group), std::move(model), options, make_peer);
  if (!options.shards.empty()) throw std::invalid_argument("shards need an island");
  return make_peer(std::move(model), std::move(options));
}

DiLoCo::DiLoCo(Group group, Model model, DiLoCoOptions options)
    : Run(make(this, std::move(group), std::move(model), std::move(options))) {
  join();
}

DiLoCo::~DiLoCo() noexcept(false) { leave(); }  // NOLINT(bugprone-exception-escape)

training::Stepper& DiLoCo::trainer() const { return dynamic_cast<training::Stepper&>(member()); }

void DiLoCo::step() { trainer().step(); }
void DiLoCo::swap_in_shared() { trainer().swap_shared(true); }
void DiLoCo::swap_out_shared() { trainer().swap_shared(false); }
bool DiLoCo::parameters_moved() { return trainer().parameters_moved(); }
std::uint64_t DiLoCo::fingerprint() const { return trainer().fingerprint(); }

void DiLoCo::shared(const std::function<void()>& use) {
  swap_in_shared();
  try {
    use();
  } catch (...) {
    swap_out_shared();
    throw;
  }
  swap_out_shared();
}

}  // namespace libatoll
