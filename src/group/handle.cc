#include "atoll/call.h"
#include "group/session.h"

namespace libatoll {

Handle::Handle(std::shared_ptr<Session> session, std::shared_ptr<Job> job)
    : session_(std::move(session)),
      job_(std::move(job)),
      exceptions_at_start_(std::uncaught_exceptions()) {}

Handle& Handle::operator=(Handle&& other) noexcept {
  Handle last(std::move(other));
  std::swap(session_, last.session_);
  std::swap(job_, last.job_);
  return *this;
}

Handle::~Handle() {  // NOLINT(bugprone-exception-escape): a wait that is not interruptible.
  if (!job_ || job_->done || session_->options().forked()) return;
  if (job_->call.kind == Call::Kind::recv || std::uncaught_exceptions() > exceptions_at_start_) {
    job_->cancelled = true;
  }
  session_->dispatcher().wait(*job_, false);
}

bool Handle::done() const { return job_->done; }

void Handle::wait() const {
  if (!job_->done) {
    session_->check_process();
    Dispatcher::refuse_in_handler();
    session_->dispatcher().wait(*job_, true);
  }
  job_->heeded = true;
  if (job_->error) std::rethrow_exception(job_->error);
}

void Handle::cancel() const {
  job_->heeded = true;
  if (job_->done) return;
  session_->check_process();
  Dispatcher::refuse_in_handler();
  job_->cancelled = true;
  session_->dispatcher().wait(*job_, false);
}

}  // namespace libatoll
