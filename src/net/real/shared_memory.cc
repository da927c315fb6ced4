#include "net/real/shared_memory.h"

#include <hwy/cache_control.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "atoll/error.h"

namespace libatoll::net {
namespace {

constexpr int kPausesBeforeYielding = 64;
constexpr auto kSpinTime = std::chrono::microseconds(200);
constexpr int kLongWaitsBeforeNoSpin = 4;

Fd create(std::size_t bytes) {
  Fd fd([] { return ::memfd_create("atoll", MFD_CLOEXEC); });
  if (!fd || ::ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0) {
    throw Error("cannot create shared memory: " + last_error());
  }
  return fd;
}

}  // namespace

SharedMemory::SharedMemory(std::size_t bytes) : SharedMemory(create(bytes)) {}

SharedMemory::SharedMemory(Fd fd) : fd_(std::move(fd)) {
  struct stat status{};
  if (::fstat(fd_.get(), &status) == 0) size_ = status.st_size;
  void* mapped =
      ::mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd_.get(), 0);
  if (mapped == MAP_FAILED) throw Error("cannot map shared memory: " + last_error());
  data_ = static_cast<std::byte*>(mapped);
}

SharedMemory::~SharedMemory() { ::munmap(data_, size_); }

SharedBell::SharedBell() : memory_(sizeof(Words)) {}

SharedBell::SharedBell(Fd fd) : memory_(std::move(fd)) { memory_.close_fd(); }

// Both sides write one word and then read the other, in sequential consistency: either the ringer
// sees the sleeper, or the kernel sees the new count.
void SharedBell::ring() {
  words().count.fetch_add(1);
  if (words().asleep.load() != 0) {
    ::syscall(SYS_futex, &words().count, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

void SharedBell::wait(std::uint32_t seen, Duration limit) {
  for (int i = 0; i < kPausesBeforeYielding; ++i) {
    if (count() != seen) return;
    hwy::Pause();
  }
  // Frames from a network come too far apart, and spinning for each would take a fifth of a core.
  const auto until = std::chrono::steady_clock::now() + kSpinTime;
  const int long_waits = long_waits_.exchange(0, std::memory_order_relaxed);
  while (long_waits < kLongWaitsBeforeNoSpin && std::chrono::steady_clock::now() < until) {
    ::sched_yield();
    if (count() != seen) return;
  }

  const timespec timeout{.tv_sec = limit.count() / std::nano::den,
                         .tv_nsec = limit.count() % std::nano::den};
  words().asleep.fetch_add(1);
  ::syscall(SYS_futex, &words().count, FUTEX_WAIT, seen, &timeout, nullptr, 0);
  words().asleep.fetch_sub(1);
  if (std::chrono::steady_clock::now() >= until)
    long_waits_.store(std::min(long_waits + 1, kLongWaitsBeforeNoSpin), std::memory_order_relaxed);
}

}  // namespace libatoll::net
