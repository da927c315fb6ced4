#pragma once

// The fingerprint is a sum over blocks, so any split among lanes, threads or GPUs gives the same.

#include "kernels/numbers.h"

namespace libatoll::kernels {

/// The avalanche of XXH64, which is a bijection.
constexpr std::uint64_t avalanche(std::uint64_t x) {
  x = (x ^ x >> 33) * 0xc2b2ae3d27d4eb4f;
  x = (x ^ x >> 29) * 0x165667b19e3779f9;
  return x ^ x >> 32;
}

/// What the bits at position `i` of a block are multiplied by, in 64 bits. The keys are distinct
/// and not zero, so changing one value or swapping two always changes the sum of the products.
constexpr std::uint32_t key_at(std::size_t i) {
  return static_cast<std::uint32_t>(avalanche(i + 1) >> 32) | 1;
}

enum class Array : std::uint8_t { shared, momentum };

/// A block's term in the fingerprint, from its sum of products.
constexpr std::uint64_t block_hash(std::uint64_t sum, std::size_t block, Array array) {
  return avalanche(sum + (2 * block + static_cast<std::uint64_t>(array) + 1) * 0x9e3779b185ebca87);
}

/// What a pass remembers of some blocks of the shared model, or of the momentum.
struct Digest {
  std::uint64_t hash = 0;
  Magnitude peak = 0;

  constexpr void add(const Digest& other) {
    hash += other.hash;
    peak = larger(peak, other.peak);
  }
};

struct Digests {
  Digest shared;
  Digest momentum;
};

}  // namespace libatoll::kernels
