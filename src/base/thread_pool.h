#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace libatoll {

/// Splits a loop over a few cores. Workers start at the first loop that needs them, and sleep when
/// idle. One thread calls it at a time.
class ThreadPool {
 public:
  /// `threads` counts the caller, so a pool of one starts none.
  explicit ThreadPool(std::size_t threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  std::size_t size() const;

  /// Calls task(0) to task(count - 1) and returns when all are done. Tasks must not throw.
  void run(std::size_t count, const std::function<void(std::size_t)>& task);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// The cores that this process may run on.
std::size_t usable_cores();

}  // namespace libatoll
