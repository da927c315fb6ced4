#pragma once

#include <cstdint>

namespace libatoll::training {

/// What DiLoCo asks of its Member beyond that: a peer's trainer, or a rank of an island.
class Stepper {
 public:
  virtual void step() = 0;
  virtual void swap_shared(bool in) = 0;
  /// Whether a round is under way that may change the shared model at any time.
  virtual bool is_aloft() const = 0;
  /// Waits until it no longer is.
  virtual void await_flight() = 0;
  virtual bool parameters_moved() = 0;
  virtual std::uint64_t fingerprint() const = 0;

 protected:
  ~Stepper() = default;
};

}  // namespace libatoll::training
