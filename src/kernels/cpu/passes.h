#pragma once

#include <cstdint>
#include <span>

#include "kernels/fingerprint.h"
#include "kernels/layout.h"

namespace libatoll::kernels::cpu {

/// The loops of a round for one instruction set. `shared`, `momentum` and `array` point to block 0
/// of the model, on a cache line; a wire pointer to the start of the chunk, at any alignment.
/// Only apply() takes topk.
struct Passes {
  /// Returns the update's peak before rounding.
  Magnitude (*encode)(const Segment& parameter, const float* shared, const Chunk& chunk,
                      std::byte* wire);

  /// Makes blocks `first` to `end` of a chunk, and returns their peak before rounding.
  Magnitude (*combine)(std::span<const std::byte* const> updates, std::span<const float> weights,
                       const Chunk& chunk, std::size_t first, std::size_t end, std::byte* wire);

  /// Copies a chunk to a cache line, past the cache, and returns a bound on its decoded values.
  Magnitude (*receive)(const Chunk& chunk, const std::byte* from, std::byte* to);

  /// A plain step does not touch the momentum, and returns no digest of it.
  Digests (*apply)(const OuterStep& step, const Chunk& chunk, const std::byte* wire, float* shared,
                   float* momentum, const Segment& parameter, std::size_t origin);

  void (*capture)(const Segment& parameter, float* shared);
  void (*restore)(const float* shared, const Segment& parameter);
  bool (*differs)(const float* shared, const Segment& parameter);
  Digest (*digest)(const float* array, Array which, const Chunk& chunk, std::size_t origin);
};

/// The passes for the best instruction set that this processor has.
const Passes& passes();

}  // namespace libatoll::kernels::cpu
