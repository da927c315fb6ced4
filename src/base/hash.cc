#include "base/hash.h"

#include <xxhash.h>

namespace libatoll {

std::uint64_t hash(std::span<const std::byte> bytes, std::uint64_t seed) {
  if (bytes.empty()) return seed;
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace libatoll
