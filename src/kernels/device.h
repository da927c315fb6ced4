#pragma once

// Memory and copies for any Place. For a GPU, work is ordered on the place's stream and failures
// throw Error; for the host, everything is done when the call returns. Any thread may call these.

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "atoll/tensor.h"
#include "base/thread_pool.h"

namespace libatoll::kernels {

/// Loads the CUDA module if need be, and returns the number of GPUs, which is at least one. Throws
/// an Error that says what is missing: the module, the driver or a device.
int count_gpus();

/// Uninitialized memory that starts on a cache line. On a GPU, allocating is slow, and freeing
/// waits for the whole device: keep buffers for reuse.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

/// Host memory that the place's device can copy to and from while the host goes on.
Buffer allocate_pinned(const Place& place, std::size_t bytes);
/// Memory in the place itself.
Buffer allocate_scratch(const Place& place, std::size_t bytes);

/// A point in a stream.
class Event {
 public:
  virtual ~Event() = default;
  /// Whether all work before it has finished.
  virtual bool done() = 0;
  /// Sleeps until then.
  virtual void wait() = 0;
};

/// Marks the work that is on the place's stream so far.
std::unique_ptr<Event> record(const Place& place);

/// Copies between any two of host memory and the place's memory, after the stream's earlier work.
/// The ranges must not overlap.
void copy(const Place& place, std::byte* to, const std::byte* from, std::size_t bytes);
/// The same, but both ranges must stay valid until the event is done. It returns before that only
/// if the host memory is pinned.
std::unique_ptr<Event> copy_async(const Place& place, std::byte* to, const std::byte* from,
                                  std::size_t bytes);

/// The reduce() of reduce.h, with the same bits, on arrays in the place's memory or pinned for it.
/// On a GPU it is only queued.
void reduce(const Place& place, DType dtype, Op op, std::span<const std::byte* const> inputs,
            std::byte* out, std::size_t count, ThreadPool& pool);

/// Memory that is kept between calls, and grows when it must.
class Reusable {
 public:
  using Allocate = Buffer (*)(const Place&, std::size_t);
  explicit Reusable(Allocate allocate) : allocate_(allocate) {}

  /// What it held is lost if it grows, or moves to another device.
  std::byte* fit(const Place& place, std::size_t bytes);
  std::byte* get() const { return memory_.get(); }

 private:
  Allocate allocate_;
  Buffer memory_;
  std::size_t size_ = 0;
  int gpu_ = -1;
};

/// The peak() of convert.h for a floating array anywhere. It waits for the stream.
double peak(const TensorView& values, Reusable& pinned, ThreadPool& pool);

}  // namespace libatoll::kernels
