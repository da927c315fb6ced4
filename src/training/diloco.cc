#include "atoll/diloco.h"

#include <fmt/format.h>

#include <charconv>

#include "base/log.h"
#include "base/scope.h"
#include "robust/zeno.h"
#include "training/donor.h"
#include "training/follower.h"
#include "training/host.h"
#include "training/sharer.h"
#include "training/visit.h"

namespace libatoll {
namespace {

using namespace coordinator;
using training::Ballot;
using training::require;

constexpr double kLeastGuestGrace = 1;

struct Terminated {};

DiLoCoOptions checked(DiLoCoOptions o) {
  require(o.sync_every >= 1, "sync_every must be at least 1", static_cast<double>(o.sync_every));
  training::check_outer_step(o.outer_lr, o.outer_momentum, o.outer_warmup);
  training::check_pace(o.quorum, o.grace);
  return o;
}

template <class Number>
Number setting_of(const Spec& spec, const std::string& key) {
  const std::string& text = std::ranges::find(spec, key, &Spec::value_type::first)->second;
  Number number{};
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

}  // namespace

/// Counts a peer's steps, and makes every `sync_every`th a round.
class DiLoCo::Trainer final : public training::Sharer {
 public:
  Trainer(DiLoCo* run, Group group, Model model, DiLoCoOptions options)
      : Sharer(std::move(group), options.weight, options.checkpoint),
        run_(run),
        options_(checked(std::move(options))),
        warmup_(training::warmup_rounds(options_.outer_warmup, options_.sync_every)) {
    if (session_.is_guest()) {
      take_settings(visit_.emplace(session_).spec());
    } else {
      defense_ =
          training::Defense::of(options_.defense, options_.weight, robust::zeno::kDefaultRate);
    }
    share(std::move(model), options_);
  }

  void join() override {
    if (visit_) check_fit();
    round(false);
  }

  void step() {
    require_member();
    note_step();
    const bool called_in =
        visit_ ? session_.is_due(holds_.round) || session_.is_out() : session_.called_in();
    if (++steps_ == options_.sync_every || called_in) {
      round(false);
    } else if (host_ && host_->lead() >= seconds_left() && 4 * steps_ >= options_.sync_every) {
      const Session::Turn turn(session_);
      host_->call_early(seconds_left());
    }
    if (host_ && host_->wants_frozen()) {
      const Session::Turn turn(session_);
      host_->shelve_frozen();
    }
    heed_termination();
  }

  void abandon() override {
    Member::abandon();
    donor_.reset();
    host_.reset();
  }

  void swap_shared(bool in) {
    if (swapped_ == in)
      throw Error(in ? "shared() cannot be nested" : "the shared model is not swapped in");
    const Session::Turn turn(session_);
    // Once the peer has left in good order, its tensors are the shared model.
    if (model_) {
      in ? model_->swap_in(!session_.followers().empty() || !session_.guests().empty())
         : model_->swap_out();
    }
    swapped_ = in;
  }

  bool parameters_moved() {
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
    Spec spec{{"the strategy", "DiLoCo"},
              {"sync_every", fmt::to_string(options_.sync_every)},
              {"outer_lr", fmt::to_string(options_.outer_lr)},
              {"outer_momentum", fmt::to_string(options_.outer_momentum)},
              {"outer_warmup", fmt::to_string(warmup_)},
              {"compression", std::string(to_string(options_.compression))},
              {"defense", training::Defense::describe(options_.defense)}};
    training::describe_pace(spec, options_.quorum, options_.grace);
    model_->describe(spec);
    return spec;
  }

  void take_settings(const Spec& run) {
    if (run.empty()) return;
    options_.sync_every = setting_of<std::int64_t>(run, "sync_every");
    options_.outer_lr = setting_of<double>(run, "outer_lr");
    options_.outer_momentum = setting_of<double>(run, "outer_momentum");
    options_.compression =
        parse_compression(std::ranges::find(run, "compression", &Spec::value_type::first)->second);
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

  double seconds_left() const {
    return step_seconds_ * static_cast<double>(options_.sync_every - steps_);
  }

  // Guests get less time than owners do, since any of them could take it in every round.
  training::Host::Timing guests_timing() const {
    const double round = step_seconds_ * static_cast<double>(options_.sync_every);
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
    commit.released = report.leaving || commit.epoch == 0 || (commit.released && has_loop_);
    if (commit.released) session_.withdraw(commit.run);
    result.bytes_sent = visit_->take_bytes_sent();
    return result;
  }

  Report standing(bool leaving) override {
    const bool joining = state_ == State::joining;
    if (!joining) model_->locate();  // This may log.
    Report report = Member::report(leaving);
    report.on_device = !defense_ && model_->wants_nccl();
    if (defense_) report.guest_room = defense_->guests_beside(session_.view().members.size());
    report.pace = pace(options_.grace, options_.quorum);
    report.pace.round_seconds = step_seconds_ * static_cast<double>(options_.sync_every);
    if (joining) return report;
    report.urgent = leaving && report.stopped &&
                    (options_.grace.limited() || training::Termination::requested());
    if (options_.transform && (steps_ > 0 || model_->parameters_moved()))
      model_->transform(options_.transform);
    report_work(report);
    report.full = !is_short();
    const bool first_try = leaving && !std::exchange(left_once_, true);
    report.unsure = first_try && !has_loop_;
    report.patient = first_try || finished_;
    return report;
  }

  void restate(Report& report, Occasion occasion) override {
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

  // Momentum sized for a whole round would carry a short one too far.
  Ballot attempt(Wire& wire, const Begin& begin) override {
    if (std::ranges::count(begin.fetchers, session_.self().id) > 0) follower_.reset();
    const kernels::OuterStep step = outer_step(!begin.full || begin.number <= warmup_);
    if (!defense_) return model_->attempt(wire, begin, step, nullptr);
    const ScopedValue calling(in_callback_, true);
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

  bool is_short() const override { return steps_ < options_.sync_every; }

  std::string fate_of_steps() const override {
    return fmt::format("its {} steps for that round are dropped", steps_);
  }

  void committed(const Commit& commit) override {
    follower_.reset();
    if (host_ && commit.counted) host_->note(record_);
    if (state_ != State::member) {
      if (host_) host_->see_off();
      donor_.reset();
      host_.reset();
    } else if (!donor_ && !visit_) {
      if (defense_) host_.emplace(session_, *model_, holds_.round, options_.grace.limited());
      donor_.emplace(session_, *model_, holds_.round, host_ ? &*host_ : nullptr);
    }
  }

  void announce() override {
    const ScopedValue calling(in_callback_, true);
    if (options_.on_round) options_.on_round(*run_);
  }

  DiLoCo* run_;
  DiLoCoOptions options_;
  std::int64_t warmup_;
  std::optional<training::Defense> defense_;
  std::optional<training::Host> host_;          // While it is a member of a defended run.
  std::optional<training::Visit> visit_;        // A guest's.
  std::optional<training::Donor> donor_;        // While it is a member.
  std::optional<training::Follower> follower_;  // While it catches up.
  bool left_once_ = false;
  bool swapped_ = false;
};

DiLoCo::DiLoCo(Group group, Model model, DiLoCoOptions options)
    : Run(std::make_unique<Trainer>(this, std::move(group), std::move(model), std::move(options))) {
  join();
}

DiLoCo::~DiLoCo() noexcept(false) { leave(); }  // NOLINT(bugprone-exception-escape)

DiLoCo::Trainer& DiLoCo::trainer() const { return static_cast<Trainer&>(member()); }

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
