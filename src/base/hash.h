#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace libatoll {

/// XXH3. It catches accidents, not forgery.
std::uint64_t hash(std::span<const std::byte> bytes, std::uint64_t seed = 0);

}  // namespace libatoll
