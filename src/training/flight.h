#pragma once

#include <atomic>
#include <functional>
#include <thread>

#include "group/session.h"

namespace libatoll::training {

/// A round that the communication thread takes this peer through, while the caller trains. It has
/// its place in the order of collectives, so a Turn waits for it.
class Flight {
 public:
  /// The work throws this where only the training thread can go on.
  struct Grounded {};
  /// The training thread did not come in time.
  struct Away {};

  /// `patience` is for attend(). Unless that is `limited`, it ends only a wait that holds up a
  /// call, since the loop may be waiting for that. Call start() next.
  Flight(Session& session, std::function<void()> work, net::Duration patience, bool limited);
  ~Flight();
  Flight(const Flight&) = delete;
  Flight& operator=(const Flight&) = delete;

  // For the training thread.

  void start();
  /// Cancels the work, and waits for that. So does the destructor.
  void cancel();
  /// Runs what attend() waits for, if anything. With `wait`, it stays until there has been such a
  /// call, or the work is over. The caller is the training thread from now on.
  void oblige(bool wait);
  bool is_over() const { return job_->done; }
  /// Once it is over: whether complete() will throw, or has work left to do.
  bool needs_trainer() const { return job_->error || grounded_; }
  /// Under a Turn: throws what the work threw, and runs it again here if it was grounded.
  void complete();

  // For the work.

  /// Has the training thread run that, at its next step or while it waits in a call. Throws Away.
  void attend(const std::function<void()>& use);
  bool is_aloft() const { return aloft_; }
  bool was_away() const { return away_; }

 private:
  Session& session_;
  std::function<void()> work_;
  net::Duration patience_;
  bool limited_;
  std::shared_ptr<Job> job_ = std::make_shared<Job>();
  std::atomic<std::thread::id> trainer_ = std::this_thread::get_id();
  bool aloft_ = true;
  bool away_ = false;
  bool grounded_ = false;
};

}  // namespace libatoll::training
