#pragma once

#include <cstddef>

#include "net/frame.h"

namespace libatoll::engines {

/// Messages to and from one peer through a library such as MPI or Gloo, in order, and into buffers
/// that are named ahead. Each starts with a net::Header. No call blocks or throws, and one thread
/// at a time makes them.
class Pipe {
 public:
  /// The last message that a pipe carries.
  static constexpr net::Header kEnd{.kind = net::Kind::text};

  virtual ~Pipe() = default;

  /// Where all messages lie, on a page's edge. Offsets count from here.
  virtual std::byte* memory() = 0;

  /// The other end must be expecting it, or about to. It must stay as it is until it has arrived.
  virtual void send(std::size_t offset, std::size_t bytes) = 0;
  /// Sends kEnd, unless that was done.
  virtual void end() = 0;
  /// Adds a buffer for one message, after those that wait already.
  virtual void expect(std::size_t offset, std::size_t most) = 0;
  /// Whether the oldest buffer has been filled. If so, it no longer waits.
  virtual bool take_arrival() = 0;

  /// Nothing more will arrive, though no kEnd has.
  virtual bool broken() const = 0;
};

}  // namespace libatoll::engines
