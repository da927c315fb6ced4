#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <optional>

#include "atoll/call.h"
#include "group/team.h"
#include "net/env.h"

namespace libatoll {

/// A call that any thread may run while others wait for it. It must not own its session.
struct Job {
  /// A collective has `work`. A message has the other two.
  std::function<void()> work;
  Call call;
  std::shared_ptr<Team> team;

  std::optional<net::Duration> deadline;
  std::atomic<bool> cancelled = false;
  std::atomic<int> waiters = 0;
  /// Its caller has been told how it ended, or has given it up.
  std::atomic<bool> heeded = false;
  /// `error` is set first. After this nothing touches the call's arrays.
  std::atomic<bool> done = false;
  std::exception_ptr error;

  bool is_message() const { return !work; }
};

}  // namespace libatoll
