#include "training/flight.h"

namespace libatoll::training {

Flight::Flight(Session& session, std::function<void()> work, net::Duration patience, bool limited)
    : session_(session), work_(std::move(work)), patience_(patience), limited_(limited) {
  job_->done = true;
  job_->work = [this] {
    const std::unique_ptr<Session, void (*)(Session*)> over(
        &session_, [](Session* one) { one->in_flight = false; });
    try {
      work_();
    } catch (const Grounded&) {
      grounded_ = true;
    }
  };
}

Flight::~Flight() { cancel(); }

void Flight::cancel() {
  if (is_over() || session_.options().forked()) return;
  session_.dispatcher().take(false);
  session_.dispatcher().give();
}

void Flight::start() {
  job_->done = false;
  session_.in_flight = true;
  try {
    session_.dispatcher().submit(job_, false);
  } catch (...) {
    job_->done = true;
    session_.in_flight = false;
    throw;
  }
}

void Flight::oblige(bool wait) {
  trainer_ = std::this_thread::get_id();
  session_.dispatcher().oblige(wait ? job_.get() : nullptr);
}

void Flight::complete() {
  aloft_ = false;
  if (job_->error) std::rethrow_exception(job_->error);
  if (std::exchange(grounded_, false)) work_();
}

void Flight::attend(const std::function<void()>& use) {
  if (!aloft_) return use();
  // It asks again and again, since the loop may take its next step on another thread.
  const net::Duration start = session_.env().now();
  while (!session_.dispatcher().borrow(trainer_, use, Session::kInterruptPeriod)) {
    const bool is_late = session_.env().now() - start > patience_ &&
                         (limited_ || session_.dispatcher().is_in_demand());
    if (!is_late && !job_->cancelled && !session_.closed()) continue;
    away_ = true;
    throw Away{};
  }
}

}  // namespace libatoll::training
