#include "base/thread_pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <latch>
#include <optional>
#include <thread>
#include <vector>

namespace libatoll {
namespace {

// Returns only if `threads` tasks run at the same time.
void meet(ThreadPool& pool, int threads) {
  std::latch everyone(threads);
  pool.run(threads, [&](std::size_t) { everyone.arrive_and_wait(); });
}

TEST(ThreadPool, RunsEveryTaskOnce) {
  ThreadPool pool(4);
  for (std::size_t loop = 0; loop < 5000; ++loop) {
    std::vector<int> runs(loop % 19);
    pool.run(runs.size(), [&](std::size_t i) { ++runs[i]; });
    ASSERT_EQ(runs, std::vector<int>(runs.size(), 1));
  }
}

TEST(ThreadPool, OfOneStaysOnTheCallersThread) {
  ThreadPool pool(1);
  const auto caller = std::this_thread::get_id();
  pool.run(100, [&](std::size_t) { EXPECT_EQ(std::this_thread::get_id(), caller); });
}

TEST(ThreadPool, SleepsWhenIdleAndWakes) {
  ThreadPool pool(3);
  meet(pool, 3);
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 100);
  meet(pool, 3);
}

TEST(ThreadPool, AForkedChildCanDestroyIt) {
  std::optional<ThreadPool> pool(3);
  meet(*pool, 3);
  const pid_t child = fork();
  if (child == 0) {
    alarm(10);
    pool.reset();
    _exit(0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace libatoll
