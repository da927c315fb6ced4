#include "atoll/run.h"

#include <exception>

#include "training/member.h"

namespace libatoll {

Run::Run(std::unique_ptr<training::Member> member)
    : member_(std::move(member)), exceptions_at_start_(std::uncaught_exceptions()) {}

Run::~Run() noexcept(false) = default;  // NOLINT(bugprone-exception-escape)

void Run::join() {
  try {
    member_->require_own_turn("join a run");
    member_->join();
  } catch (...) {
    abandon();
    throw;
  }
}

void Run::leave() { std::uncaught_exceptions() > exceptions_at_start_ ? abandon() : finish(); }
void Run::abandon() { member_->abandon(); }

void Run::finish() {
  if (member_->state_ != training::Member::State::member) return;
  try {
    member_->require_own_turn("leave the run");
    member_->finish();
  } catch (...) {
    abandon();
    throw;
  }
}

std::optional<std::int64_t> Run::next_step(std::int64_t total) { return member_->next_step(total); }
void Run::stop() { member_->stopped_ = true; }
bool Run::finished() const { return member_->finished_; }
void Run::log(const std::string& key, double value) { member_->log(key, value); }

void Run::track(const std::string& name, Tracked object) {
  member_->saver_.track(name, std::move(object));
}

Group& Run::group() { return member_->group_; }
int Run::slot() const { return member_->group_.slot(); }
int Run::slots() const { return member_->slots(); }

std::string Run::id() const {
  const std::lock_guard lock(member_->mutex_);
  return member_->id_;
}

bool Run::is_leader() const { return member_->leader_; }
std::int64_t Run::step_count() const { return member_->step_count(); }

std::optional<Round> Run::last_round() const {
  const std::lock_guard lock(member_->mutex_);
  return member_->last_round_;
}

}  // namespace libatoll
