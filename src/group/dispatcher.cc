#include "group/dispatcher.h"

#include "atoll/error.h"
#include "base/scope.h"
#include "base/thread.h"
#include "group/session.h"

namespace libatoll {
namespace {

// What this thread is doing.
thread_local bool serving = false;
thread_local bool handling = false;
thread_local bool interrupted = false;
thread_local bool patient = false;

std::exception_ptr failure(const char* text) { return std::make_exception_ptr(Error(text)); }

}  // namespace

void Dispatcher::check_interrupt() {
  const auto& check = session_.options().check_interrupt;
  if (!check || serving || patient) return;
  const ScopedValue inside(handling, true);
  interrupted = true;
  check();
  interrupted = false;
}

bool Dispatcher::in_handler() { return handling; }

void Dispatcher::refuse_in_handler() {
  if (handling) throw Error("the group is in the middle of another call; make one call at a time");
}

bool Dispatcher::has_work() const { return !queue_.empty() || session_.mailbox().busy(); }

void Dispatcher::seize() {
  driver_ = std::this_thread::get_id();
  ++depth_;
}

void Dispatcher::leave() {
  if (--depth_ > 0) return;
  driver_ = {};
  changed_.notify_all();
  if (has_work()) rouse();
}

void Dispatcher::rouse() {
  if (!background_ || stopped_) return;
  if (!thread_.joinable()) thread_ = start_thread("atoll-calls", [this] { serve(); });
  roused_.notify_one();
}

bool Dispatcher::pause(Lock& lock, net::Duration limit) {
  if (lend(lock)) return true;
  if (changed_.wait_for(lock, limit) == std::cv_status::no_timeout) return false;
  lock.unlock();
  const std::unique_ptr<Lock, void (*)(Lock*)> relock(&lock, [](Lock* held) { held->lock(); });
  check_interrupt();
  return false;
}

bool Dispatcher::lend(Lock& lock) {
  if (wanted_ == nullptr || wanted_->thread != std::this_thread::get_id() || patient) return false;
  Loan& loan = *std::exchange(wanted_, nullptr);
  const std::thread::id borrower = std::exchange(driver_, loan.thread);
  lock.unlock();
  try {
    (*loan.work)();
  } catch (...) {
    loan.error = std::current_exception();
  }
  lock.lock();
  driver_ = borrower;
  loan.returned = true;
  changed_.notify_all();
  return true;
}

bool Dispatcher::borrow(std::thread::id thread, const std::function<void()>& work,
                        std::optional<net::Duration> patience) {
  if (thread == std::this_thread::get_id()) {
    work();
    return true;
  }
  const net::Duration start = session_.env().now();
  Loan loan{thread, &work};
  Lock lock(mutex_);
  wanted_ = &loan;
  changed_.notify_all();
  while (!loan.returned) {
    const bool is_late = patience && session_.env().now() - start > *patience;
    if (wanted_ != nullptr && (is_late || running_->cancelled || session_.closed())) {
      wanted_ = nullptr;
      return false;
    }
    changed_.wait_for(lock, Session::kInterruptPeriod);
  }
  lock.unlock();
  if (loan.error) std::rethrow_exception(loan.error);
  return true;
}

void Dispatcher::oblige(Job* awaited) {
  Lock lock(mutex_);
  if (awaited == nullptr || !background_) return void(lend(lock));
  while (!awaited->done && !pause(lock, Session::kInterruptPeriod)) continue;
}

// Runs `work` as the driver, with the lock let go. It gives what was thrown in it. An interruption
// belongs to this thread's caller, so that is thrown again.
template <class Work>
void Dispatcher::drive_for(Lock& lock, Work work) {
  seize();
  lock.unlock();
  interrupted = false;
  const std::exception_ptr thrown = work();
  lock.lock();
  running_ = nullptr;
  leave();
  if (thrown && interrupted) std::rethrow_exception(thrown);
}

void Dispatcher::run_next(Lock& lock) {
  std::shared_ptr<Job> job = std::move(queue_.front());
  queue_.pop_front();
  running_ = job.get();
  drive_for(lock, [&] {
    std::exception_ptr thrown;
    try {
      const ScopedValue bounds(session_.bounds, {job->deadline, &job->cancelled});
      // One that was given up in the queue still has its place in the order.
      job->done ? session_.abandon_collective() : job->work();
    } catch (...) {
      thrown = std::current_exception();
    }
    --unfinished_;
    if (!job->done) finish(*job, interrupted ? failure("the call was interrupted") : thrown);
    return thrown;
  });
  if (!job->call.neighbors.graph) return;
  // A topology may hold a caller's function, whose destructor may wait for a lock of the caller's.
  lock.unlock();
  job.reset();
  lock.lock();
}

// Until that message is done, or all are, or somebody has better use for the session.
void Dispatcher::carry_mail(Lock& lock, const Job* awaited) {
  const bool may_yield = background_ && vacant();
  drive_for(lock, [&]() -> std::exception_ptr {
    Mailbox& mailbox = session_.mailbox();
    const auto step = [&] {
      const bool enough = awaited != nullptr ? awaited->done.load() : !mailbox.busy();
      return enough || (may_yield && (busy() || takers_ > 0)) ? Session::Progress::done
                                                              : Session::Progress::none;
    };
    try {
      session_.drive(step, [&] { return mailbox.awaited(); });
      return nullptr;
    } catch (...) {
      if (!interrupted) mailbox.fail_all(std::current_exception());
      return std::current_exception();
    }
  });
}

void Dispatcher::serve() {
  serving = true;
  Lock lock(mutex_);
  while (!stopped_) {
    if (vacant() && !queue_.empty()) {
      run_next(lock);
    } else if (vacant() && takers_ == 0 && has_work()) {
      carry_mail(lock, nullptr);
    } else {
      roused_.wait(lock);
    }
  }
}

void Dispatcher::take(bool orderly) {
  const ScopedValue waiting(patient, !orderly);
  Lock lock(mutex_);
  if (!orderly) {
    for (const auto& job : queue_) job->cancelled = true;
    if (running_ != nullptr) running_->cancelled = true;
  }
  const auto held_up = [this] { return !mine() && !vacant(); };
  if (held_up() || !queue_.empty()) {
    ++takers_;
    const std::unique_ptr<Dispatcher, void (*)(Dispatcher*)> done(this, [](Dispatcher* self) {
      --self->takers_;
      self->roused_.notify_one();
    });
    session_.env().bell().ring();
    while (held_up() || !queue_.empty()) {
      held_up() ? void(pause(lock, Session::kInterruptPeriod)) : run_next(lock);
    }
  }
  seize();
}

void Dispatcher::give() {
  const Lock lock(mutex_);
  leave();
}

void Dispatcher::submit(std::shared_ptr<Job> job, bool will_wait) {
  const Lock lock(mutex_);
  if (stopped_) throw Error("the group is closed");
  if (job->is_message()) {
    session_.mailbox().post(std::move(job));
  } else {
    queue_.push_back(std::move(job));
    ++unfinished_;
  }
  if (!vacant()) {
    session_.env().bell().ring();
  } else if (!will_wait) {
    rouse();
  }
}

void Dispatcher::wake() {
  const Lock lock(mutex_);
  if (vacant()) rouse();
}

void Dispatcher::wait(Job& job, bool interruptible) {
  const ScopedValue waiting(patient, !interruptible);
  ++job.waiters;
  const std::unique_ptr<Job, void (*)(Job*)> done(&job, [](Job* own) { --own->waiters; });
  Lock lock(mutex_);
  if (!vacant() && (job.is_message() || job.cancelled)) session_.env().bell().ring();
  while (!job.done) {
    const net::Duration left =
        job.deadline ? *job.deadline - session_.env().now() : Session::kInterruptPeriod;
    const bool queued = !job.is_message() && running_ != &job;
    const bool expired = job.cancelled || left.count() <= 0;
    const bool must_drive = mine() || (vacant() && (!background_ || stopped_));
    if (queued && !job.cancelled && (must_drive || (vacant() && queue_.front().get() == &job))) {
      run_next(lock);
    } else if (queued && expired) {
      job.error = job.cancelled ? failure("the call was cancelled")
                                : std::make_exception_ptr(Timeout(
                                      "the call timed out while an earlier one was still running"));
      job.done = true;
    } else if (job.is_message() && (must_drive || (vacant() && queue_.empty() && takers_ == 0))) {
      carry_mail(lock, &job);
    } else {
      pause(lock, queued ? std::min(left, Session::kInterruptPeriod) : Session::kInterruptPeriod);
    }
  }
}

void Dispatcher::finish(Job& job, std::exception_ptr error) {
  job.error = std::move(error);
  const Lock lock(mutex_);
  job.done = true;
  changed_.notify_all();
}

void Dispatcher::stop() {
  Lock lock(mutex_);
  stopped_ = true;
  roused_.notify_one();
  std::thread thread = std::move(thread_);
  // A signal handler may close the group under a call that waits here, or that drives.
  changed_.wait(lock, [this] { return mine() || vacant(); });
  const auto pending = std::exchange(queue_, {});
  drive_for(lock, [&] {
    const std::exception_ptr closed = failure("the group was closed before the call was done");
    for (const auto& job : pending) {
      if (!job->done) finish(*job, closed);
    }
    session_.mailbox().fail_all(closed);
    return nullptr;
  });
  lock.unlock();
  if (thread.joinable()) thread.join();
}

}  // namespace libatoll
