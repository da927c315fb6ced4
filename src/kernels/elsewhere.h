#pragma once

#include "kernels/replica.h"

namespace libatoll::kernels {

/// A Place whose memory is other processes', as an island's model is to its first rank. Its
/// pointers only name that memory. copy() and make_replica() turn to it, and no other kernel can.
class Elsewhere {
 public:
  /// One of the two is host memory.
  virtual void copy(std::byte* to, const std::byte* from, std::size_t bytes) = 0;
  /// Of all its trained tensors. A result() of it is valid only until the next.
  virtual std::unique_ptr<Replica> make_replica(Compression codec, const Division& division) = 0;
  /// Has those processes copy the replica's state, and after it the feedback if that is wanted. Any
  /// thread may read that copy, which lasts as long as the function. There is one at a time.
  using ReadCopy = std::function<void(std::size_t offset, std::span<std::byte> to)>;
  virtual ReadCopy copy_state(bool with_feedback) = 0;

 protected:
  ~Elsewhere() = default;
};

}  // namespace libatoll::kernels
