#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "group/job.h"

namespace libatoll {

class Session;

/// Says which thread drives a session, and runs its queued collectives in order.
///
/// A caller drives whenever it can, since handing over costs more than a small call does. The
/// communication thread starts at the first need, and drives while work is pending and no caller
/// does. Any thread may call these, but not from within a job.
class Dispatcher {
 public:
  /// With no `background` thread, a job runs only once somebody waits.
  Dispatcher(Session& session, bool background) : session_(session), background_(background) {}

  /// Waits for the queued collectives, and then makes this thread the driver. It may be already.
  /// Unless it is `orderly`, it cancels them, and cannot be interrupted.
  void take(bool orderly = true);
  void give();

  void submit(std::shared_ptr<Job> job, bool will_wait);
  /// The mailbox has become busy.
  void wake();
  /// Returns once the job is done, or throws if the wait is interrupted.
  void wait(Job& job, bool interruptible);
  /// For the driver.
  void finish(Job& job, std::exception_ptr error);
  /// Whether a collective is queued or running.
  bool busy() const { return unfinished_ > 0; }
  /// Whether anything waits for the one that is running.
  bool is_in_demand() const { return unfinished_ > 1 || takers_ > 0; }

  /// For a running job: has that thread run `work` as the driver, when it next waits here or calls
  /// oblige(). Throws what that throws. Gives false if it has not come within `patience`.
  bool borrow(std::thread::id thread, const std::function<void()>& work,
              std::optional<net::Duration> patience);
  /// With a job, it waits until that borrows this thread or is done.
  void oblige(Job* awaited);

  /// For a session that is closing: fails what is pending, and ends the communication thread.
  void stop();

  /// Runs the session's check_interrupt, unless this is the communication thread.
  void check_interrupt();
  /// Whether this thread is in that. The second throws if so.
  static bool in_handler();
  static void refuse_in_handler();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Loan {
    std::thread::id thread;
    const std::function<void()>* work;
    bool returned = false;
    std::exception_ptr error;
  };

  bool lend(Lock& lock);
  bool mine() const { return driver_ == std::this_thread::get_id(); }
  bool vacant() const { return driver_ == std::thread::id(); }
  bool has_work() const;
  void seize();
  void leave();
  void rouse();
  /// Says whether this thread was borrowed.
  bool pause(Lock& lock, net::Duration limit);
  template <class Work>
  void drive_for(Lock& lock, Work work);
  void run_next(Lock& lock);
  void carry_mail(Lock& lock, const Job* awaited);
  void serve();

  Session& session_;
  const bool background_;
  std::atomic<int> unfinished_ = 0;
  std::atomic<int> takers_ = 0;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  std::condition_variable roused_;
  std::deque<std::shared_ptr<Job>> queue_;
  Job* running_ = nullptr;
  Loan* wanted_ = nullptr;
  std::thread::id driver_;
  int depth_ = 0;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace libatoll
