#pragma once

#include <functional>
#include <memory>
#include <string>

#include "net/env.h"

// A tunnel is a stream between two ends that cannot dial each other. Each dials the same relay and
// sends a frame of the kind `tunnel` that holds the other's fingerprint. The relay answers with one
// that has a verdict as its part. After `joined` it only copies bytes, and the two ends start a TLS
// session of their own inside.

namespace libatoll::net {

inline constexpr std::size_t kMaxTunnelRequest = 64;

enum class Verdict : std::uint8_t {
  joined,
  absent,   ///< The other end did not come.
  full,     ///< The relay carries all that it can.
  unknown,  ///< It does not serve this caller.
  failed,   ///< The way to the relay, or through it, did not work. No relay sends this.
};

struct Tunneled {
  Verdict verdict = Verdict::failed;
  std::unique_ptr<Stream> stream;  ///< Null unless joined.
  std::string error;
};

/// Makes a tunnel through `relay` to the end that has `fingerprint`, which must do the same from
/// the other side. It gives up on a relay, or an other end, that is silent for `silence`.
std::unique_ptr<Pending> dial_tunnel(Env& env, const Destination& relay, const Identity& identity,
                                     std::string fingerprint, Side side, Duration silence,
                                     std::function<void(Tunneled)> done);

}  // namespace libatoll::net
