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

 protected:
  ~Elsewhere() = default;
};

}  // namespace libatoll::kernels
