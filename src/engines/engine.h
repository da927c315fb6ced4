#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "coordinator/messages.h"
#include "net/frame.h"

namespace libatoll::engines {

/// Frames to and from one peer, in order, in buffers that the link lends. No call blocks: whenever
/// a call that gave nothing may give something, the link rings the Env's bell. One thread at a time
/// uses a link. Its buffers are bounded, so a sender waits for a slow receiver.
class Link {
 public:
  virtual ~Link() = default;

  /// Room for a payload of up to net::kMaxPayload bytes, or null if there is none yet.
  virtual std::byte* reserve(std::size_t bytes) = 0;
  /// Sends `payload`, which is that room or is copied there. `header.bytes` is at most what was
  /// reserved.
  virtual void send(const net::Header& header, const std::byte* payload) = 0;

  /// The oldest frame, with its payload in `*payload`, or null. It stays until release().
  virtual const net::Header* peek(const std::byte** payload) = 0;
  virtual void release() = 0;

  /// No frame will ever arrive beyond those that peek() can already give.
  virtual bool closed() const = 0;
};

/// Moves bytes between the peers of a group. Every algorithm is written above this.
class Engine {
 public:
  virtual ~Engine() = default;

  virtual std::string_view name() const = 0;
  /// Null until the link is up. One that cannot be made is reported to the coordinator.
  virtual std::shared_ptr<Link> link(coordinator::PeerId peer) = 0;

  /// Starts to deliver what was sent and then close every link. Rings the bell once drained().
  virtual void drain() = 0;
  virtual bool drained() const = 0;
};

}  // namespace libatoll::engines
