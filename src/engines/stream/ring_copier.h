#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace libatoll::engines {

/// Copies into a ring that another core reads, in whichever way is faster just now.
///
/// Between cores that share a cache, ordinary stores win. Between dies or sockets, taking each line
/// back from the reader costs about twice as much as going through memory. The scheduler moves
/// peers, and a virtual machine hides where they are, so this times both ways as it goes.
class RingCopier {
 public:
  void copy(std::byte* to, std::span<const std::byte> from);

 private:
  std::array<double, 2> cost_{};  // Seconds a byte: through the cache, and past it.
  std::uint64_t copies_ = 0;
};

}  // namespace libatoll::engines
