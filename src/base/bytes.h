#pragma once

#include <cstddef>
#include <cstring>
#include <span>

namespace libatoll {

/// memcpy, for a source that may be empty and null. GCC 12 turns std::ranges::copy of const bytes
/// into a loop that is several times slower.
inline void copy_bytes(std::byte* to, std::span<const std::byte> from) {
  if (!from.empty()) std::memcpy(to, from.data(), from.size());
}

}  // namespace libatoll
