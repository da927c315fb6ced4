#pragma once

#include <atomic>
#include <cstddef>

#include "net/env.h"
#include "net/real/fd.h"

namespace libatoll::net {

/// Memory that another process can map by being given its descriptor. It has no name, so nothing
/// is left behind when the processes die.
class SharedMemory {
 public:
  /// New and zeroed. Both throw Error.
  explicit SharedMemory(std::size_t bytes);
  explicit SharedMemory(Fd fd);
  ~SharedMemory();
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }
  int fd() const { return fd_.get(); }
  /// The mapping stays.
  void close_fd() { fd_ = Fd(); }

 private:
  Fd fd_;
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

/// A bell that processes on one machine can ring for each other. A waiter spins briefly, yielding
/// its core to any peer that wants it, and then sleeps on a futex. After a few long waits it sleeps
/// at once.
class SharedBell final : public Bell {
 public:
  SharedBell();
  explicit SharedBell(Fd fd);

  std::uint32_t count() const override { return words().count.load(); }
  void ring() override;
  void wait(std::uint32_t seen, Duration limit) override;

  int fd() const { return memory_.fd(); }

 private:
  struct Words {
    std::atomic<std::uint32_t> count;
    std::atomic<std::uint32_t> asleep;
  };
  Words& words() const { return *reinterpret_cast<Words*>(memory_.data()); }

  SharedMemory memory_;
  std::atomic<int> long_waits_ = 0;  // In a row.
};

}  // namespace libatoll::net
