#include "engines/stream/ring_copier.h"

#include <algorithm>
#include <chrono>

#include "base/bytes.h"
#include "kernels/reduce.h"

namespace libatoll::engines {
namespace {

constexpr std::size_t kSmallestTimed = 16 << 10;
// One copy in this many goes the other way. It is prime, so as to fall on every kind of chunk.
constexpr std::uint64_t kProbeEvery = 17;
// The reader also pays for what bypassed the cache, and that is not timed.
constexpr double kMargin = 1.2;

}  // namespace

void RingCopier::copy(std::byte* to, std::span<const std::byte> from) {
  if (from.size() < kSmallestTimed) return copy_bytes(to, from);
  const bool past_cache = (kMargin * cost_[1] < cost_[0]) != (++copies_ % kProbeEvery == 0);
  const auto start = std::chrono::steady_clock::now();
  past_cache ? kernels::copy_past_cache(to, from.data(), from.size()) : copy_bytes(to, from);
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;

  // A copy that was preempted says little.
  const double sample = took.count() / static_cast<double>(from.size());
  double& cost = cost_.at(past_cache ? 1 : 0);
  cost = cost == 0 ? sample : cost + (std::min(sample, 2 * cost) - cost) / 4;
}

}  // namespace libatoll::engines
