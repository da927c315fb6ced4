#pragma once

#include <cstddef>
#include <span>

namespace libatoll {

/// Lets a collective run on host memory that a GPU is still filling, and already draining. This one
/// is for memory that is simply there.
class Pace {
 public:
  virtual ~Pace() = default;

  /// Comes before a part of the input is read.
  virtual void need(std::span<const std::byte> /*input*/) {}
  /// Comes after a part of the output is written, once for each byte.
  virtual void wrote(std::span<const std::byte> /*output*/) {}

  static Pace& none() {
    static Pace instance;
    return instance;
  }
};

}  // namespace libatoll
