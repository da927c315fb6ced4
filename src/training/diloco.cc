#include "atoll/diloco.h"

#include <fmt/core.h>

#include <exception>

#include "training/trainer.h"

namespace libatoll {

DiLoCo::DiLoCo(Group group, Model model, DiLoCoOptions options)
    : trainer_(
          std::make_unique<Trainer>(*this, std::move(group), std::move(model), std::move(options))),
      exceptions_at_start_(std::uncaught_exceptions()) {
  try {
    trainer_->join();
  } catch (...) {
    abandon();
    throw;
  }
}

DiLoCo::~DiLoCo() noexcept(false) {  // NOLINT(bugprone-exception-escape)
  std::uncaught_exceptions() > exceptions_at_start_ ? abandon() : finish();
}

void DiLoCo::step() { trainer_->step(); }
void DiLoCo::abandon() { trainer_->abandon(); }

void DiLoCo::finish() {
  try {
    trainer_->finish();
  } catch (...) {
    abandon();
    throw;
  }
}

std::optional<std::int64_t> DiLoCo::next_step(std::int64_t total) {
  return trainer_->next_step(total);
}
void DiLoCo::stop() { trainer_->stopped_ = true; }
bool DiLoCo::finished() const { return trainer_->finished_; }
void DiLoCo::log(const std::string& key, double value) { trainer_->log(key, value); }

void DiLoCo::swap_in_shared() { trainer_->swap_shared(true); }
void DiLoCo::swap_out_shared() { trainer_->swap_shared(false); }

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

bool DiLoCo::parameters_moved() {
  const Session::Turn turn(trainer_->session_);
  auto& model = trainer_->model_;
  if (!model || trainer_->swapped_) return false;
  model->locate();
  return model->parameters_moved();
}

Group& DiLoCo::group() { return trainer_->group_; }
int DiLoCo::slot() const { return trainer_->group_.slot(); }
int DiLoCo::slots() const { return trainer_->session_.slots(); }

std::string DiLoCo::id() const {
  const std::string& first = trainer_->session_.self().run_id;
  return trainer_->index_ == 0 ? first : fmt::format("{}-{}", first, trainer_->index_.load());
}

bool DiLoCo::is_leader() const { return trainer_->leader_; }
std::int64_t DiLoCo::step_count() const { return trainer_->record_.step + trainer_->steps_; }

std::optional<Round> DiLoCo::last_round() const {
  const std::lock_guard lock(trainer_->mutex_);
  return trainer_->last_round_;
}

std::uint64_t DiLoCo::fingerprint() const { return trainer_->fingerprint_; }

}  // namespace libatoll
