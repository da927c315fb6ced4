#pragma once

#include <memory>

#include "atoll/tensor.h"
#include "kernels/device.h"

namespace libatoll {

/// Pinned host memory through which a GPU tensor reaches an engine that moves host memory. It is
/// kept between calls, since pinning is slow.
class Staging {
 public:
  ~Staging();

  /// Room for `bytes`, once the last upload() has read what was there.
  std::byte* room(const Place& place, std::size_t bytes);
  /// A host copy of a tensor, made after the earlier work on its stream.
  TensorView download(const TensorView& tensor);
  /// Queues a copy of the first `bytes` on the place's stream, and does not wait for it.
  void upload(const Place& place, std::byte* to, std::size_t bytes);

 private:
  kernels::Buffer memory_;
  std::size_t size_ = 0;
  std::unique_ptr<kernels::Event> uploaded_;
};

}  // namespace libatoll
