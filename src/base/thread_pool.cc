#include "base/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace libatoll {
namespace {

// A condition that threads wait for: spinning at first, since the loops of one pass follow each
// other within microseconds, and then asleep.
class Signal {
 public:
  template <class Ready>
  void wait(Ready ready) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
    while (std::chrono::steady_clock::now() < deadline) {
      if (ready()) return;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  // Call after the sequentially consistent write that makes the condition true.
  void notify() {
    if (sleepers_ == 0) return;
    {
      const std::lock_guard lock(mutex_);
    }
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_ = 0;
};

// Linux may queue a new thread behind the one that made it, for milliseconds, while other cores
// idle. This moves it, and leaves it free to move again.
void send_to_another_core(std::thread& thread) {
  cpu_set_t all;
  const int own = sched_getcpu();
  if (own < 0 || sched_getaffinity(0, sizeof all, &all) != 0) return;
  cpu_set_t others = all;
  CPU_CLR(own, &others);
  if (pthread_setaffinity_np(thread.native_handle(), sizeof others, &others) == 0)
    pthread_setaffinity_np(thread.native_handle(), sizeof all, &all);
}

}  // namespace

struct ThreadPool::State {
  std::size_t size = 1;
  pid_t process = 0;  // The one that the workers live in.
  std::vector<std::thread> workers;

  // These two are read only by a thread that has claimed a task, and so keeps the loop open.
  const std::function<void(std::size_t)>* task = nullptr;
  std::size_t count = 0;

  std::atomic<std::size_t> unclaimed = 0;
  std::atomic<std::size_t> unfinished = 0;
  std::atomic<bool> stopping = false;
  Signal work;
  Signal done;

  void drain() {
    for (std::size_t left = unclaimed; left > 0;) {
      if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
      (*task)(count - left);
      if (--unfinished == 0) done.notify();
      left = unclaimed;
    }
  }

  void serve() {
    while (!stopping) {
      drain();
      work.wait([this] { return unclaimed > 0 || stopping; });
    }
  }
};

ThreadPool::ThreadPool(std::size_t threads) : state_(std::make_unique<State>()) {
  state_->size = std::max<std::size_t>(threads, 1);
}

ThreadPool::~ThreadPool() {
  // A forked child has no workers to join, and may have inherited a held lock.
  if (!state_->workers.empty() && state_->process != getpid()) {
    [[maybe_unused]] const State* abandoned = state_.release();
    return;
  }
  state_->stopping = true;
  state_->work.notify();
  for (std::thread& worker : state_->workers) worker.join();
}

std::size_t ThreadPool::size() const { return state_->size; }

void ThreadPool::run(std::size_t count, const std::function<void(std::size_t)>& task) {
  State& state = *state_;
  if (count <= 1 || state.size == 1) {
    for (std::size_t i = 0; i < count; ++i) task(i);
    return;
  }
  while (state.workers.size() + 1 < std::min(count, state.size)) {
    state.process = getpid();
    send_to_another_core(state.workers.emplace_back([&state] { state.serve(); }));
  }
  state.task = &task;
  state.count = count;
  state.unfinished = count;
  state.unclaimed = count;
  state.work.notify();
  // The caller claims tasks too, so it never waits for a worker that has not been given a core.
  state.drain();
  state.done.wait([&state] { return state.unfinished == 0; });
}

std::size_t usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(std::thread::hardware_concurrency(), 1U);
}

}  // namespace libatoll
