#include "atoll/diloco.h"

#include <fmt/format.h>

#include <cmath>

#include "base/scope.h"
#include "training/member.h"
#include "training/shared_model.h"

namespace libatoll {
namespace {

using namespace coordinator;
using training::Ballot;
using training::require;

constexpr std::int64_t kWarmupSteps = 300;

DiLoCoOptions checked(DiLoCoOptions o) {
  require(o.sync_every >= 1, "sync_every must be at least 1", static_cast<double>(o.sync_every));
  require(o.outer_lr > 0 && std::isfinite(static_cast<float>(o.outer_lr)),
          "outer_lr must be positive and finite", o.outer_lr);
  require(o.outer_momentum >= 0 && static_cast<float>(o.outer_momentum) < 1,
          "outer_momentum must be at least 0 and below 1", o.outer_momentum);
  require(o.outer_warmup.value_or(0) >= 0, "outer_warmup must be at least 0",
          static_cast<double>(o.outer_warmup.value_or(0)));
  return o;
}

}  // namespace

/// Counts a peer's steps, and makes every `sync_every`th a round.
class DiLoCo::Trainer final : public training::Member {
 public:
  Trainer(DiLoCo* run, Group group, Model model, DiLoCoOptions options)
      : Member(std::move(group), options.weight),
        run_(run),
        options_(checked(std::move(options))),
        warmup_(options_.outer_warmup.value_or((kWarmupSteps - 1) / options_.sync_every + 1)) {
    const Session::Turn turn(session_);
    model_.emplace(std::move(model), options_, session_);
  }

  void join() override { round(false); }

  void step() {
    require_member();
    note_step();
    if (++steps_ == options_.sync_every) round(false);
  }

  void finish() override {
    while (state_ == State::member) round(true);
    model_.reset();
  }

  void swap_shared(bool in) {
    if (swapped_ == in)
      throw Error(in ? "shared() cannot be nested" : "the shared model is not swapped in");
    const Session::Turn turn(session_);
    // Once the peer has left in good order, its tensors are the shared model.
    if (model_) in ? model_->swap_in() : model_->swap_out();
    swapped_ = in;
  }

  bool parameters_moved() {
    const Session::Turn turn(session_);
    if (!model_ || swapped_) return false;
    model_->locate();
    return model_->parameters_moved();
  }

  std::int64_t step_count() const override { return record_.step + steps_; }
  std::uint64_t fingerprint() const { return fingerprint_; }

 private:
  void require_own_turn(std::string_view what) const override {
    if (swapped_) throw Error(fmt::format("cannot {} inside shared()", what));
    Member::require_own_turn(what);
  }

  Spec spec() const {
    Spec spec{{"the strategy", "DiLoCo"},
              {"sync_every", fmt::to_string(options_.sync_every)},
              {"outer_lr", fmt::to_string(options_.outer_lr)},
              {"outer_momentum", fmt::to_string(options_.outer_momentum)},
              {"outer_warmup", fmt::to_string(warmup_)},
              {"compression", std::string(to_string(options_.compression))}};
    model_->describe(spec);
    return spec;
  }

  Report standing(bool leaving) {
    const bool joining = state_ == State::joining;
    if (!joining) model_->locate();  // This may log.
    Report report = Member::report(leaving);
    report.fingerprint = model_->fingerprint();
    report.on_device = model_->wants_nccl();
    if (joining) {
      report.spec = spec();
      report.usable = model_->usable();
      return report;
    }
    report.changed_buffers = model_->collect();
    report.has_work = steps_ > 0 || !report.changed_buffers.empty() || model_->parameters_moved();
    report.full = steps_ == options_.sync_every;
    report.steps = steps_;
    const bool first_try = leaving && !std::exchange(left_once_, true);
    report.unsure = first_try && !has_loop_;
    report.patient = first_try || finished_;
    return report;
  }

  Ballot attempt(Wire& wire, const Begin& begin) {
    // Momentum sized for a whole round would carry a short one too far.
    const kernels::OuterStep step{.plain = !begin.full || begin.number <= warmup_,
                                  .lr = static_cast<float>(options_.outer_lr),
                                  .momentum = static_cast<float>(options_.outer_momentum),
                                  .look_ahead = true};
    return model_->attempt(wire, begin, step);
  }

  void round(bool leaving) {
    const Session::Floor floor(session_);
    const net::Duration start = session_.env().now();
    Result result;
    try {
      const Session::Turn turn(session_);
      result = agree(standing(leaving), std::bind_front(&Trainer::attempt, this));
      if (!accept(result.commit)) return model_.reset();
      steps_ = 0;
      model_->commit();
      fingerprint_ = model_->fingerprint();
      if (result.own_update_bad) model_->repair();
      record(result, net::seconds(session_.env().now() - start));
    } catch (...) {
      abandon();
      throw;
    }

    if (!result.commit.counted || !options_.on_round) return;
    const ScopedValue calling(in_callback_, true);
    options_.on_round(*run_);
  }

  DiLoCo* run_;
  DiLoCoOptions options_;
  std::int64_t warmup_;
  std::optional<training::SharedModel> model_;  // Freed on leaving.
  std::int64_t steps_ = 0;                      // Since the last commit.
  bool left_once_ = false;
  bool swapped_ = false;
  std::atomic<std::uint64_t> fingerprint_ = 0;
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
