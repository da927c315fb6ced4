#include "group/choice.h"

#include "net/frame.h"

namespace libatoll::choice {
namespace {

// Above this round trip, hops cost more than anything else.
constexpr double kLongLink = 1e-3;
constexpr double kAssumedBytesPerSecond = 100e6 / 8;
// From this many hosts on, talking to all at once makes for small frames and crowded switches. At
// 16 it still measures as fast as anything else.
constexpr std::size_t kLargeGroup = 64;
constexpr std::size_t kSmallShare = 4 << 10;

bool is_long(const Terrain& terrain) { return terrain.links.round_trip > kLongLink; }
bool shares_hosts(const Terrain& terrain) {
  return terrain.hosts > 1 && terrain.hosts < terrain.host.size();
}
bool is_large(const Terrain& terrain) { return terrain.hosts >= kLargeGroup && !is_long(terrain); }

// Whether the busiest link carries `extra` bytes more in less time than a second hop takes.
bool one_hop_wins(const Terrain& terrain, double extra) {
  const double known = terrain.links.bytes_per_second;
  return extra <= (known > 0 ? known : kAssumedBytesPerSecond) * terrain.links.round_trip / 2;
}

// A pipeline of n hops pays off once every peer has several chunks to keep it full.
bool fills_a_ring(const Terrain& terrain, std::size_t bytes) {
  return bytes >= 8 * net::kChunkBytes * terrain.host.size();
}

}  // namespace

bool goes_with_opening(std::size_t bytes, std::size_t receivers) {
  return bytes * receivers <= net::kChunkBytes;
}

Algorithm for_allreduce(const Terrain& terrain, std::size_t bytes, bool encoded) {
  if (terrain.hosts == 1) return Algorithm::direct;
  if (shares_hosts(terrain)) return Algorithm::two_level;
  const auto peers = static_cast<double>(terrain.host.size());
  if (one_hop_wins(terrain, static_cast<double>(bytes) * (peers - 1) * (1 - 2 / peers))) {
    return Algorithm::one_hop;
  }
  if (!is_large(terrain) || encoded) return Algorithm::direct;
  return fills_a_ring(terrain, bytes) ? Algorithm::ring : Algorithm::halving;
}

// In one hop the root takes in n - 1 arrays, and in two hops 2(n - 1)/n.
Algorithm for_reduce(const Terrain& terrain, std::size_t bytes) {
  const auto peers = static_cast<double>(terrain.host.size());
  return one_hop_wins(terrain, static_cast<double>(bytes) * (peers - 1) * (1 - 2 / peers))
             ? Algorithm::one_hop
             : Algorithm::direct;
}

Algorithm for_broadcast(const Terrain& terrain, std::size_t bytes) {
  const auto peers = static_cast<double>(terrain.host.size());
  if (terrain.hosts == 1 || one_hop_wins(terrain, static_cast<double>(bytes) * (peers - 2))) {
    return Algorithm::one_hop;
  }
  if (shares_hosts(terrain)) return Algorithm::two_level;
  if (!is_large(terrain)) return Algorithm::direct;
  // A tree's root sends everything log n times.
  if (bytes < kSmallShare * terrain.host.size()) return Algorithm::tree;
  return fills_a_ring(terrain, bytes) ? Algorithm::ring : Algorithm::direct;
}

}  // namespace libatoll::choice
